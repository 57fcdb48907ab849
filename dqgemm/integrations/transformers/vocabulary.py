"""transformers' methods that change a model's vocabulary, for models whose tables are packed."""

import warnings
from functools import wraps
from typing import Any

from dqgemm.convert.float_model import dequantize_layers
from dqgemm.convert.rollback import unchanged_on_error
from dqgemm.convert.tables import check_ties, packed_tables


def extend_vocabulary_methods(model_class: Any) -> None:
    resize, tie = model_class.resize_token_embeddings, model_class.tie_weights

    @wraps(resize)
    def resize_token_embeddings(
        model: Any, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if names := packed_tables(model):
            embedding = model.get_input_embeddings()
            rows = embedding.weight.shape[0]
            if new_num_tokens in (None, rows) and rows % (pad_to_multiple_of or 1) == 0:
                model.vocab_size = rows  # transformers sets it here too, and Gemma 4 reads it afterwards
                return embedding
            with unchanged_on_error(model):
                dequantize_layers(model, names)
            advice = "quantize_model(model, embedding_bits=...) packs them again"
            warnings.warn(f"Resizing turns these to float: {', '.join(names)}. {advice}", stacklevel=2)
        return resize(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)

    @wraps(tie)
    def tie_weights(model: Any, *args: Any, **kwargs: Any) -> Any:
        if any(vars(model).get("_float_ties", ())):  # a part, such as T5's encoder, ties nothing itself
            check_ties(model)
        return tie(model, *args, **kwargs)

    model_class.resize_token_embeddings, model_class.tie_weights = resize_token_embeddings, tie_weights
