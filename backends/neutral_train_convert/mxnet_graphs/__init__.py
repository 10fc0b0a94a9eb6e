"""MXNet's part in a conversion: tracing a block, and running a graph to check its port."""

from neutral_train_convert.export import GraphRunner
from neutral_train_convert.mxnet_graphs import faults, running, shapes, tracing


class MXNetGraphs(GraphRunner):
    export = staticmethod(tracing.export)
    guess_shapes = staticmethod(shapes.guess_shapes)
    outputs = staticmethod(running.outputs)
    gradients = staticmethod(running.gradients)
    has_a_faulty_backward = staticmethod(faults.has_a_faulty_backward)
