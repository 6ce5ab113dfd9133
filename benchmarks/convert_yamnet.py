"""Convert YAMNet's int8 TFLite classifier to a float32 ONNX graph that a recipe can name as a teacher.

Usage: python -m benchmarks.convert_yamnet yamnet.tflite yamnet.onnx

The graph maps log-mel patches (batch, 1, 64, 96) to logits (batch, 521). It omits YAMNet's front end.
"""

import sys

import numpy as np
import onnx
from ai_edge_litert.interpreter import Interpreter
from onnx import TensorProto, helper, numpy_helper

BAND_COUNT, FRAME_COUNT, CLASS_COUNT = 64, 96, 521


def build_graph(interpreter):
    tensors = {tensor["index"]: tensor for tensor in interpreter.get_tensor_details()}
    nodes = [helper.make_node("Transpose", ["log_mel"], ["0"], perm=[0, 1, 3, 2])]
    constants = []

    def dequantize(index):
        values, parameters = interpreter.get_tensor(index), tensors[index]["quantization_parameters"]
        shape = [-1 if axis == parameters["quantized_dimension"] else 1 for axis in range(values.ndim)]
        return values * parameters["scales"].reshape(shape if values.ndim > 1 else -1)

    def add_node(operator, *arrays, **attributes):
        names = [f"{len(nodes)}.{index}" for index in range(len(arrays))]
        constants.extend(map(numpy_helper.from_array, (np.asarray(a, np.float32) for a in arrays), names))
        nodes.append(
            helper.make_node(operator, [nodes[-1].output[0], *names], [str(len(nodes))], **attributes)
        )

    for operation in interpreter._get_ops_details():
        name, inputs, output = operation["op_name"], operation["inputs"], tensors[operation["outputs"][0]]
        if name in ("CONV_2D", "DEPTHWISE_CONV_2D"):
            is_depthwise = name == "DEPTHWISE_CONV_2D"
            weight = dequantize(inputs[1]).transpose((3, 0, 1, 2) if is_depthwise else (0, 3, 1, 2))
            stride = int(tensors[inputs[0]]["shape"][1] // output["shape"][1])
            padding = weight.shape[2] // 2
            add_node(
                "Conv",
                weight,
                dequantize(inputs[2]),
                strides=[stride] * 2,
                pads=[padding * (stride == 1)] * 2 + [padding] * 2,  # TensorFlow's SAME padding.
                group=len(weight) if is_depthwise else 1,
            )
            scale, zero_point = output["quantization"]
            add_node("Clip", 0, scale * (127 - zero_point))  # ReLU, and the saturation of int8.
        elif name == "FULLY_CONNECTED" and output["shape"][-1] == CLASS_COUNT:
            add_node("GlobalAveragePool")
            add_node("Flatten")
            add_node("Gemm", dequantize(inputs[1]), dequantize(inputs[2]), transB=1)
    nodes[-1].output[0] = "logits"
    return helper.make_graph(
        nodes,
        "yamnet",
        [helper.make_tensor_value_info("log_mel", TensorProto.FLOAT, ["batch", 1, BAND_COUNT, FRAME_COUNT])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", CLASS_COUNT])],
        constants,
    )


def main():
    source_path, output_path = sys.argv[1:]
    interpreter = Interpreter(source_path, experimental_preserve_all_tensors=True)
    interpreter.allocate_tensors()
    model = helper.make_model(
        build_graph(interpreter), opset_imports=[helper.make_opsetid("", 17)], ir_version=9
    )
    onnx.save(model, output_path)


if __name__ == "__main__":
    main()
