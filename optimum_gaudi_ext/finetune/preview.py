"""A job's data as text to read, with nothing trained."""

from optimum_gaudi_ext.finetune.data.reading import open_data
from optimum_gaudi_ext.finetune.data.records.preview import preview_both
from optimum_gaudi_ext.finetune.job import Job
from optimum_gaudi_ext.runtime.imports import import_transformers


def preview_records(job: Job) -> str:
    """It needs no model, and does not wait for torch's import."""
    data = open_data(job)
    return preview_both(data.training, data.evaluation)


def preview_tokens(job: Job) -> str:
    """As the job's model will get them."""
    data = open_data(job)
    import_transformers()
    from optimum_gaudi_ext.finetune.model.loading import LanguageModel
    from optimum_gaudi_ext.finetune.tokenization import Tokenization

    return Tokenization(job, data, LanguageModel(job.model, job.max_length)).preview()
