"""What these tests share."""

from unittest import mock

from optimum_gaudi_ext.modeling import self_check


def applied(plan):
    return {name for name, is_on, _ in plan.replacements if is_on}


def leave_kernels_unchecked():
    """For the rest of this process. To compile the check takes longer than a model does."""
    mock.patch.object(self_check, "check", return_value=None).start()
