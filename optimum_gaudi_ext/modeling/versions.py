import transformers
from packaging.version import Version

from optimum_gaudi_ext.planning.messages import GaudiError

TRANSFORMERS_RELEASE = Version(transformers.__version__).release


def require_trainer_support() -> None:
    if TRANSFORMERS_RELEASE < (5, 3):
        raise GaudiError(
            f"The Gaudi trainers need Transformers 5.3 or later, but {transformers.__version__} "
            "is installed. Run `pip install 'transformers>=5.3'`. The arguments and GaudiConfig "
            "work on 4.55 too."
        )
