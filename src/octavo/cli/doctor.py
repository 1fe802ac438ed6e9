"""`octavo doctor` describes this machine and runs the kernels' self-checks."""

import json
from dataclasses import asdict

import typer

from octavo.cli.flags import DeviceName, Json
from octavo.cli.terminal import say, show, write_table


def doctor(
    device: DeviceName = "auto",
    as_json: Json = False,
) -> None:
    """Say what each recipe runs on here, and check every kernel against the reference."""
    from octavo.bench.doctor import REPORT_VERSION, describe_setup, routes, self_checks
    from octavo.training.device import find_device

    chosen = find_device(device)
    write, machine, recipes = say if as_json else show, describe_setup(chosen), list(routes(chosen))
    write_table(list(machine.items()), write)
    write("")
    write("What each recipe runs on")
    rows = []
    for route in recipes:
        kind = f"{route.backend}{', emulated' if route.emulated else ''}" if route.backend else "FAILED"
        rows.append((route.recipe, f"{kind}: {route.how}"))
    write_table(rows, write, indent="  ")

    write("")
    write("Self-checks")
    checks = []
    for group in self_checks(chosen):  # each is printed as it ends, since a kernel's first compile is slow
        checks += group
        faults = [check for check in group if check.problem]
        write(f"  {group[0].recipe}: {len(group) - len(faults)} of {len(group)} passed")
        for check in faults:
            write(f"    FAILED {', '.join(filter(None, (check.op, check.kernel)))}: {check.problem}")
    failures = sum(bool(check.problem) for check in checks) + sum(not route.backend for route in recipes)
    write("")
    write(f"Failed checks: {failures}." if failures else f"All {len(checks)} checks passed.")

    if as_json:
        lists = {"recipes": [asdict(route) for route in recipes], "checks": [asdict(c) for c in checks]}
        print(json.dumps({"version": REPORT_VERSION, "ok": not failures, "machine": machine, **lists}))
    if failures:
        raise typer.Exit(1)
