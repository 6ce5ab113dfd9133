"""Measure the inference cost of Iqbal's recipes at full width: CPU time per 10 s segment, and parameters.

python -m benchmarks.iqbal_cost

The segment has no silence. The networks are untrained, which affects neither measurement.
"""

import time

import numpy as np

from sensord.audio.decode import Audio
from sensord.audio.frontend import compute_log_mel_windows
from sensord.domain.context import CONTEXT_SIZE
from sensord.domain.taxonomy import Taxonomy
from sensord.model.runtime import CpuGraph
from trainer.export.graphs import export_float32_graph, quantize_to_int8
from trainer.nets.network import Network
from trainer.recipe import Recipe, load_recipe

TAXONOMY = Taxonomy.from_names(map(str, range(41)))
SEGMENT = Audio(np.random.default_rng(0).normal(0, 0.1, 480_000).astype(np.float32), 48_000)


def measure_cost(recipe: Recipe) -> np.ndarray:
    """Return the totals over all folds: float32 seconds, int8 seconds, and millions of parameters."""
    network = Network(recipe.architecture, recipe.front_end.bands, TAXONOMY, TAXONOMY.keys, single_label=True)
    features = compute_log_mel_windows(SEGMENT, recipe.front_end)
    inputs = {"features": features, "context": np.zeros((len(features), CONTEXT_SIZE), np.float32)}
    graph = export_float32_graph(network, recipe.front_end.frames, free_frames=False)
    seconds = []
    for content in (graph.SerializeToString(), quantize_to_int8(graph, features[:1], inputs["context"][0])):
        run_graph = CpuGraph(content)
        run_graph({name: values[:1] for name, values in inputs.items()})
        start_s = time.process_time()
        run_graph(inputs)
        seconds.append(time.process_time() - start_s)
    return recipe.folds * np.array([*seconds, sum(weight.numel() for weight in network.parameters()) / 1e6])


def main() -> None:
    stacks = [load_recipe(f"iqbal-stack-{size}") for size in (4, 8)]
    costs = {member.name: measure_cost(member) for member in stacks[1].members}
    costs |= {stack.name: sum(costs[member.name] for member in stack.members) for stack in stacks}
    print("| recipe | float32 | int8 | weights |\n|---|---|---|---|")
    for name, (float32, int8, weights) in costs.items():
        print(f"| `{name}` | {float32:.1f} s | {int8:.1f} s | {weights:.0f} M |")


if __name__ == "__main__":
    main()
