"""Faults planted in copies of the exported models."""

import numpy as np
from onnx import helper, numpy_helper


def shift_box_head(detector):
    """Adds to the last bias of RT-DETR's last box head, which moves boxes by a few hundredths."""
    last = [n for n in detector.graph.node if n.op_type == "Add" and "decoder/bbox_embed" in n.name][-1]
    index = list(detector.graph.node).index(last)
    shifted, last.output[0] = last.output[0], "unshifted"
    detector.graph.initializer.append(numpy_helper.from_array(np.float32([0.3, 0, 0, 0]), "shift"))
    detector.graph.node.insert(index + 1, helper.make_node("Add", ["unshifted", "shift"], [shifted]))
    return detector


def ignore_mask(model):
    """Replaces the attention mask with ones."""
    for node in model.graph.node:
        node.input[:] = ["ones" if name == "attention_mask" else name for name in node.input]
    model.graph.initializer.append(numpy_helper.from_array(np.int64(1), "one"))
    model.graph.node.insert(0, helper.make_node("Max", ["attention_mask", "one"], ["ones"]))
    return model
