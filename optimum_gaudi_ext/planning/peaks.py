"""The most operations a second that Intel states for each card's dense matrix products."""

# By the SDK's name for the card, and the precision. Intel states none for the first Gaudi.
PEAK_FLOPS = {
    ("GAUDI2", "bf16"): 432e12,
    ("GAUDI2", "fp8"): 865e12,
    ("GAUDI3", "bf16"): 1678e12,
    ("GAUDI3", "fp8"): 1678e12,
}
