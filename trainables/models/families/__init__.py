"""What each family of models needs beyond the defaults.

Most families are a row of the table in `others.py`. Those that pretraining can build have a file of their
own.
"""

from typing import Any

from trainables.extensions.table import Table
from trainables.models.families.family import Buildable, Family
from trainables.models.loading import is_stock
from trainables.settings import Settings

FAMILIES = Table(__name__, Family, "a family of models")
ARCHITECTURES = Table(__name__, Buildable, "an architecture that pretraining builds")
UNKNOWN = Family("")
# By the beginning of their model_type. These were trained in bf16, and their activations can pass 65,504.
_OVERFLOW_FP16 = ("gemma2", "gemma3", "gemma4", "gpt_oss", "glm4", "plamo2")


def overflows_fp16(config: Any) -> bool:
    return str(config.get_text_config().model_type).startswith(_OVERFLOW_FP16)


def family_of(model: Any) -> Family:
    """That of its text model."""
    return FAMILIES.get(model.config.get_text_config().model_type, UNKNOWN) if is_stock(model) else UNKNOWN


def model_config(settings: Settings, vocab_size: int, end_id: int) -> Any:
    """Of the model that pretraining builds."""
    return ARCHITECTURES[settings.architecture].config(
        settings, vocab_size=vocab_size, bos_token_id=end_id, eos_token_id=end_id, tie_word_embeddings=True
    )
