"""What the files in a model's folder are, judged by their names. Patterns are matched against relative paths."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

VOCABULARIES = ("tokenizer.*", "*.tokenizer", "*vocab.*", "vocab-*", "*.model", "*.spm", "*.tiktoken", "tekken.json")
# What loading a model, its tokenizer or its processor may read, besides the config and the weights.
COMPANIONS = (
    *("generation_config.json", "*processor_config.json", "chat_template.*", *VOCABULARIES),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "merges.txt", "bpe.codes", "dict.txt"),
    *("normalizer.json", "emoji.json", "byte_maps.json", "word_shape.json", "word_pronunciation.json"),
)
LICENCES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt", "NOTICE.md")
MODELOPT_SETTINGS = "hf_quant_config.json"
# Files that may hold quantization settings, each with the method that it implies when it names none.
QUANTIZATION_SETTINGS = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": None,
    MODELOPT_SETTINGS: "modelopt",
}
CHAT_TEMPLATES = "additional_chat_templates"
MODULE_LIST = "modules.json"  # sentence-transformers lists a model's stages here, each with its sub-folder

# The names that transformers and sentence-transformers give to settings and vocabularies. They are exact, unlike
# COMPANIONS, because they decide what may be deleted.
STANDARD_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja", "chat_template.json", MODULE_LIST),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "source.spm", "target.spm", "normalizer.json"),
    *("sentence_bert_config.json", "config_sentence_transformers.json"),
)
STANDARD_WEIGHTS = tuple(
    name
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin"))
    for name in (f"{stem}.{suffix}", f"{stem}.{suffix}.index.json", f"{stem}-[0-9]*-of-*[0-9].{suffix}")
)

# The same weights again: in another precision, exported for another runtime, or as the state of a training run.
OTHER_WEIGHTS = (
    *("model.*.safetensors", "model.safetensors.index.*", "pytorch_model.*", "tf_model*", "flax_model*"),
    *("model.bin", "model.pt", "model.pth", "model.ckpt*", "openvino_*", "consolidated*"),
    *("*.onnx", "*.onnx_data*", "*.onnx.data", "*.h5", "*.msgpack", "*.ot", "*.gguf", "*.tflite", "*.pte", "*.nemo"),
    *("*.mlmodel", "*.mlpackage/*", "onnx/*", "openvino/*", "coreml/*", "metal/*", "original/*"),
    *("optimizer.pt", "optimizer.bin", "checkpoint-[0-9]*/*", "global_step[0-9]*/*"),
)
HIDDEN = (".*", "*/.*", "__pycache__/*", "*/__pycache__/*")


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
