"""Exports a peer's model to ONNX."""

import torch


class _NormalizedPoolerOutput(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, inputs):
        return torch.nn.functional.normalize(self.network(inputs).pooler_output.flatten(1))


def export_pooled_output(network, example_input, output_path):
    """Export the normalized `pooler_output` of a transformers model, for any batch size."""
    torch.onnx.export(
        _NormalizedPoolerOutput(network).eval(),
        (example_input,),
        output_path,
        input_names=["input"],
        dynamic_shapes=({0: "batch"},),
        external_data=False,
    )
