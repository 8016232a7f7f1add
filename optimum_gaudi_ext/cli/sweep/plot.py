"""One picture of a sweep: its history, the trials' curves, and the objective by each parameter."""

import io
import warnings
from typing import Any

import numpy as np
from matplotlib import pyplot
from optuna.visualization import matplotlib as plots
from PIL import Image

from optimum_gaudi_ext.integrations.optuna import SweepStudy


def plot_as_png(study: SweepStudy) -> bytes:
    pyplot.switch_backend("agg")  # No window opens.
    warnings.filterwarnings("ignore", "Attempting to set identical")  # For a single value.
    metric = study.metric.replace("$", r"\$")  # Or it would start a formula.
    history = _image(plots.plot_optimization_history(study.optuna, target_name=metric))
    curves = _image(plots.plot_intermediate_values(study.optuna))
    slices = _image(plots.plot_slice(study.optuna, target_name=metric))
    width, top = max(history.width + curves.width, slices.width), max(history.height, curves.height)
    picture = Image.new("RGB", (width, top + slices.height), "white")
    for image, corner in ((history, (0, 0)), (curves, (history.width, 0)), (slices, (0, top))):
        picture.paste(image, corner)
    picture.save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def _image(axes: Any) -> Image.Image:
    """Optuna draws each plot on a figure of its own."""
    figure = np.ravel(axes)[0].figure
    for panel in figure.axes:
        if panel.get_xscale() == "linear":  # Choices are text. A log scale's labels are formulas.
            pyplot.setp(panel.get_xticklabels(), parse_math=False)
    figure.savefig(buffer := io.BytesIO(), bbox_inches="tight")
    pyplot.close(figure)
    return Image.open(buffer)
