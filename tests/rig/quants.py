"""Repositories of one model in many quants, as hollow files."""

from unittest import mock

from rig import shapes

# The type of most matrices, and of those that llama-quantize gives more bits.
TYPES = {
    "IQ1_S": ("IQ1_S", "Q2_K"),
    "IQ1_M": ("IQ1_M", "Q2_K"),
    "IQ2_XXS": ("IQ2_XXS", "Q2_K"),
    "IQ2_XS": ("IQ2_XS", "Q3_K"),
    "IQ2_S": ("IQ2_S", "Q3_K"),
    "IQ2_M": ("IQ2_S", "Q4_K"),
    "Q2_K": ("Q2_K", "Q4_K"),
    "IQ3_XXS": ("IQ3_XXS", "Q3_K"),
    "IQ3_S": ("IQ3_S", "Q3_K"),
    "IQ3_M": ("IQ3_S", "Q4_K"),
    "Q3_K_M": ("Q3_K", "Q5_K"),
    "Q3_K_L": ("Q3_K", "Q6_K"),
    "IQ4_XS": ("IQ4_XS", "Q5_K"),
    "Q4_0": ("Q4_0", "Q5_K"),
    "Q4_K_S": ("Q4_K", "Q5_K"),
    "Q4_K_M": ("Q4_K", "Q6_K"),
    "Q4_1": ("Q4_1", "Q6_K"),
    "UD-Q4_K_XL": ("Q4_K", "Q8_0"),
    "Q5_K_S": ("Q5_K", "Q5_K"),
    "Q5_K_M": ("Q5_K", "Q6_K"),
    "Q6_K": ("Q6_K", "Q6_K"),
    "UD-Q6_K_XL": ("Q6_K", "Q8_0"),
    "Q8_0": ("Q8_0", "Q8_0"),
    "UD-Q8_K_XL": ("Q8_0", "BF16"),
    "BF16": ("BF16", "BF16"),
}


def write(folder, shape, quants=TYPES, **options):
    """The files by their names, as `Hub.publish` takes them. `options` are for `shapes.write`."""
    folder.mkdir(parents=True, exist_ok=True)
    make, files = shapes.SHAPES[shape], {}
    for quant in quants:
        name = f"model-{quant}.gguf"
        with mock.patch.dict(shapes.SHAPES, {shape: _requantized(make, *TYPES[quant])}):
            files[name] = shapes.write(folder / name, shape, **options)
    return files


def _requantized(make, most, larger):
    def remake(**options):
        shape = make(**options)
        for name, (kind, *dimensions) in shape.tensors.items():
            if kind != "F32":
                shape.tensors[name] = (most if kind == "Q4_K" else larger, *dimensions)
        return shape

    return remake
