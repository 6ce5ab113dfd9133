"""Small model files whose outputs follow from the level of their input."""

import onnx

from sensord.audio.frontend import FrontEnd
from sensord.domain.taxonomy import Taxonomy
from sensord.model.archive import write_model
from sensord.model.manifest import Manifest, Member

TAXONOMY = Taxonomy(coarse={"1": "loud", "2": "untrained"}, fine={"1-1": "louder", "2-1": "orphan"})


def compile_graph(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> {text}').SerializeToString()


# Each probability increases with the mean level, and the fine tags have a larger bias than their parents.
LOUDNESS_GRAPH = compile_graph("""g (float[N, T, 64] features) => (float[N, 4] probabilities)
    <float[1, 4] slope = {0.1, 0.1, 0.1, 0.1}, float[4] bias = {2, -9, 3, 3}> {
    level = ReduceMean<axes = [1, 2]>(features)  row = Flatten(level)
    logits = Gemm(row, slope, bias)  probabilities = Sigmoid(logits) }""")
# A step of 32 frames is active above -20 dB, and the window's probability is that of its loudest step.
BURST_GRAPH = compile_graph("""g (float[N, T, 64] features)
    => (float[N, 4] probabilities, float[N, S, 4] frame_probabilities)
    <int64[3] shape = {0, -1, 2048}, float[4] bias = {20, 20, 20, -99}> {
    steps = Reshape(features, shape)  level = ReduceMean<axes = [2]>(steps)
    logits = Add(level, bias)  frame_probabilities = Sigmoid(logits)
    probabilities = ReduceMax<axes = [1], keepdims = 0>(frame_probabilities) }""")
MEAN_GRAPH = compile_graph("""g (float[N, M, 4] members) => (float[N, 4] probabilities) {
    probabilities = ReduceMean<axes = [1], keepdims = 0>(members) }""")
MEMBER = Member(
    front_end=FrontEnd(), frame_step=32, cpu_graph="g", cpu_precision="float32", gpu_graph="g", weights="w"
)


def write_test_model(path, graph=LOUDNESS_GRAPH, **changes):
    tags = ("coarse.loud", "fine.louder", "fine.orphan")
    manifest = Manifest(**{"name": "test", "taxonomy": TAXONOMY, "tags": tags, "members": [MEMBER]} | changes)
    write_model(path, manifest, {"g": graph, "w": b"weights", "head": MEAN_GRAPH})
    return path
