// Runs a whole attention launch's index arithmetic and masks on the host, and records what each block would do.

// clang-format off: the kernels' headers need its declarations
#include "device.h"
// clang-format on

#include "attention/scores.cuh"
#include "attention/spare_rows.cuh"
#include "attention/splits.cuh"

using namespace dq;

// Counts the keys that one lane's scores keep, of the WarpKeys from `first_key` on.
template <int WarpKeys>
void visit_keys(const Attention& p, const AttentionWork& work, int strip, int first_key, int* visits) {
  float scores[WarpKeys / 2] = {};
  StripScores<Mode::kPlain> masker;
  masker.start(p, work, strip);
  if (!work.unmasked(p).contains(first_key, WarpKeys)) masker.mask(p, scores, first_key);
  for (int i = 0; i < WarpKeys / 2; ++i) {
    const Row row = work.row(p, row_of_lane(strip, row_of(i)));
    if (!row.real || scores[i] == -kInfinity) continue;
    const Place place = work.request.place_at(p, work.request.first_key + first_key + first_key_of_lane() + key_of(i));
    const int64_t result_row = work.request.result_rows(p).in_output(p.heads, row.token, row.head);
    ++visits[(result_row * p.outer + place.outer) * p.inner + place.inner];
  }
}

struct Record {
  int request, index, count, slot, key_blocks;
};

// `visits` is [result rows, heads, store rows]. `records` gets one entry for each tile that has tokens, and their
// count is returned.
extern "C" int run_grid(const Attention& p, int strips, int block_keys, int* visits, Record* records) {
  int count = 0;
  for (int block = 0; block < p.tiles; ++block) {
    AttentionWork work;
    Split split;
    Warp::run([&] { work = find_work<true>(p, block, block_keys, split = {}); });
    if (work.tokens <= 0) continue;
    records[count++] = {work.request.index, split.index, split.count, split.slot, work.blocks};
    const int first = work.first_block * block_keys, end = first + work.blocks * block_keys;
    const bool wide = block_keys % 128 == 0;  // a lane's mask then takes all 32 bits
    for (int key = first; key < end; key += wide ? 128 : 16) {
      for (int strip = 0; strip < strips; ++strip) {
        for (threadIdx.x = 0; threadIdx.x < 32; ++threadIdx.x)
          (wide ? visit_keys<128> : visit_keys<16>)(p, work, strip, key, visits);
      }
    }
  }
  return count;
}

extern "C" void run_clearing(const Attention& p, int blocks, int warps) {
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < 32 * warps; ++threadIdx.x) clear_spare_rows(p, threadIdx.x / 32, warps);
  }
}

// Where the merge kernel puts a packed decode step's head: its row of the output, and its log-sum-exp.
extern "C" bool merged_place(const Attention& p, int request, int head, int64_t* place) {
  const PackedRows rows(p.q_offsets, p.q_inner, request);
  const ResultRows result = {0, p.q_inner, rows.first};
  place[0] = result.in_output(p.heads, 0, head);
  place[1] = result.in_lse(p.heads, 0, head);
  return rows.count > 0;
}
