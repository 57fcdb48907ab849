"""dqgemm in other libraries. Importing this package registers our quantizer and attention with transformers."""

try:
    from transformers import core_model_loading  # noqa: F401  (new in version 5)
except ImportError as error:
    raise ImportError(f"this needs transformers 5: pip install 'transformers>=5.17' ({error})") from error

from transformers.modeling_utils import PreTrainedModel

from dqgemm.convert.model_classes import extend_model_class
from dqgemm.integrations import quantizer
from dqgemm.integrations.transformers import attention
from dqgemm.integrations.transformers.vocabulary import extend_vocabulary_methods

attention.register()
quantizer.register()
extend_model_class(PreTrainedModel)
extend_vocabulary_methods(PreTrainedModel)
