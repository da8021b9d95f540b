"""compressed-tensors' `pack-quantized` format. Values and zero points are both stored plus 8."""

from vllm_ckq.formats.scheme import Part, Scheme


def scheme(group: int | None, symmetric: bool) -> Scheme:
    """Describe a layer."""
    return Scheme(
        group,
        values=Part("weight_packed", output_dim=0, packed_dim=1),
        scales=Part("weight_scale", output_dim=0),
        zeros=None if symmetric else Part("weight_zero_point", output_dim=0, packed_dim=0),
        unused=("weight_shape",),
    )
