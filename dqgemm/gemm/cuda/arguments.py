"""The arguments of the GEMM's kernels. Their C++ structs in csrc/kernels/gemm explain the fields."""

from dqgemm.runtime import Int64, Struct

PROBLEM_POINTERS = ("x", "words", "records", "exponent", "bias", "residual", "out", "routes", "workspace")
LINKED_POINTERS = ("squares", "gain", "weighted", "out_squares")
RESIDENT_POINTERS = ("x", "gain", "words", "records", "exponent", "bias", "residual", "out", "choices", "shares")


class ChoiceFormat(Struct):
    experts: int
    bytes: int


class GateFields(Struct):
    input_limit: float
    output_limit: float
    up_limit: float
    up_offset: float
    slope: float


class Problem(Struct, pointers=PROBLEM_POINTERS):
    x_stride: Int64
    residual_stride: Int64
    out_stride: Int64
    tokens: Int64
    width: int
    x_columns: int
    panels: int
    chunks: int
    records_per_panel: int
    bias_type: int
    bias_width: int
    activation: int
    gated: bool
    gate: GateFields
    wide_output: bool
    choices: ChoiceFormat
    tile_tokens: int
    channel_tiles: int
    splits: int
    stages: int
    prefetch_steps: int
    evict_weights: bool


class Waves(Struct):
    workers: int
    token_tiles: int
    whole_tiles: int
    left_over_units: int
    ragged_units: int
    early_workers: int
    early_share: int
    early_units: int
    late_share: int


class PersistentProblem(Struct):
    gemm: Problem
    waves: Waves


class LinkedProblem(Struct, pointers=LINKED_POINTERS):
    gemm: Problem
    epsilon: float


class Gather(Struct, pointers=("x", "columns", "out")):
    x_stride: Int64
    in_features: int
    out_vectors: int
    staged: bool


class ResidentProblem(Struct, pointers=RESIDENT_POINTERS):
    strips: int
    steps: int
    expert_steps: int
    experts: int
    top_k: int
    records_per_panel: int
    bias_type: int
    activation: int
    gated: bool
    inverse_width: float
    epsilon: float


class Rounding(Struct, pointers=("x", "columns", "out")):
    x_stride: Int64
    in_features: int
    out_vectors: int


class Dense(Struct, pointers=("words", "records", "exponent", "columns", "picks", "out")):
    piece_rows: int
    stored_pieces: int
    in_features: int
    chunks: int
    records_per_panel: int
