from octavo.core.tables import render_table


def test_columns_align_by_printed_width():
    rows = [("name", "size", "note"), ("大き", "1", ""), ("", "20000", "x")]
    assert render_table(rows, right={1}) == "name   size  note\n大き      1\n      20000  x"


def test_names_are_neither_interpreted_nor_cut(monkeypatch):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
    long = "a long.name " * 500 + "end"
    first, second = render_table([("[red]:smile:[/oops]\x1b[2J\n\t\udcff", "1"), (long, "2")]).splitlines()
    assert first.split() == ["[red]:smile:[/oops]\\x1b[2J\\n\\t\\udcff", "1"]
    assert second == f"{long}  2"
