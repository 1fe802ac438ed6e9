"""Chooses each layer's bit width greedily, by the KL divergence that each added bit removes."""

from dataclasses import dataclass

Mix = dict[str, int]  # maps each layer's name to its bit width


@dataclass(frozen=True)
class LayerCosts:
    """Each layer's number of weights, and the estimated KL divergence that it adds at each width."""

    sizes: dict[str, int]
    kl: dict[str, dict[int, float]]

    def kl_of(self, mix: Mix) -> float:
        return sum(self.kl[name][width] for name, width in mix.items())

    def narrowest(self) -> Mix:
        return {name: min(self.kl[name]) for name in self.sizes}

    def best_upgrade(self, mix: Mix, spare_bits: float) -> tuple[str, int] | None:
        """Returns the layer and wider width, within `spare_bits`, that remove the most KL for each bit."""
        best, best_gain = None, 0.0
        for name, now in mix.items():
            kl = self.kl[name]
            for width in kl:
                cost = (width - now) * self.sizes[name]
                if 0 < cost <= spare_bits and (gain := (kl[now] - kl[width]) / cost) > best_gain:
                    best, best_gain = (name, width), gain
        return best


def upgrade_path(costs: LayerCosts) -> list[Mix]:
    """Returns the mixes from the narrowest to the most accurate. Each has the least KL for its size."""
    path = [costs.narrowest()]
    while upgrade := costs.best_upgrade(path[-1], float("inf")):
        path.append(path[-1] | dict([upgrade]))
    return path


def within_budget(costs: LayerCosts, mean_bits: float) -> Mix:
    """Returns the most accurate mix that it finds with a mean width of at most `mean_bits`."""
    mix = costs.narrowest()
    spare = sum((mean_bits - width) * costs.sizes[name] for name, width in mix.items())
    while upgrade := costs.best_upgrade(mix, spare):
        name, width = upgrade
        spare -= (width - mix[name]) * costs.sizes[name]
        mix[name] = width
    return mix
