// The weight formats that have a reader, by their `weight_type`. Like multiply.h, this is compiled once for each
// instruction set.

// What the readers share.
#include "formats/minifloat.h"
#include "formats/panel.h"

// The readers.
#include "formats/dense.h"
#include "formats/fp4.h"
#include "formats/fp8.h"
#include "formats/integer.h"

constexpr Format kFormats[] = {
    {"dense", kernel_with<DenseReader>},  // for any type that is not listed
    {"int", integer_kernel},
    {"fp8", kernel_with<Fp8Reader>},
    {"mxfp4", kernel_with<Mxfp4Reader>},
    {"nvfp4", kernel_with<Nvfp4Reader>},
};
