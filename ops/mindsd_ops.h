// The C interface of the native kernels. mindsd_kit/kernels/native.py mirrors it.
#pragma once

#include <stdint.h>

#define MINDSD_API extern "C" __attribute__((visibility("default")))

enum { MINDSD_ABI_VERSION = 4, MINDSD_MAX_HEAD_SIZE = 256 };
enum { MINDSD_FLOAT32, MINDSD_FLOAT16, MINDSD_BFLOAT16 };
enum { MINDSD_OK, MINDSD_BAD_ARGUMENT, MINDSD_OUT_OF_MEMORY };

// Strides count elements, and 0 broadcasts. An optional tensor that is absent has no data.
struct mindsd_tensor {
  void* data;
  int64_t stride[4];
};

// GOMP_parallel. Running on the host's own pool avoids competing with its spinning threads.
typedef void (*mindsd_thread_pool)(void (*work)(void*), void* context, unsigned threads, unsigned flags);

// Blocks are cut from the tokens after ordering. Results return to each query's own position.
struct mindsd_attention {
  int64_t batch, heads, kv_heads, q_len, kv_len, head_size, value_size;
  int64_t q_block, kv_block;
  int64_t summary_size;  // keys per summary of a skipped block; divides kv_block; 0 drops skipped blocks
  // If not 0, the call is a probe. Its mask has a row for each query, with the level from which each block is kept.
  // `out` is then float32 [batch, heads, q_len, levels * (value_size + 1)], as probe.inc describes, with no `lse`.
  int64_t levels;
  int64_t dtype;
  int64_t threads;
  double scale;
  mindsd_thread_pool thread_pool;  // optional
  mindsd_tensor q, k, v, out;      // [batch, heads or kv_heads, tokens, size]
  mindsd_tensor lse;               // float32 [batch, heads, q_len]
  mindsd_tensor block_mask;        // bytes [batch, heads, query blocks, key blocks]
  mindsd_tensor q_order;           // optional int64 [batch, heads, q_len]
  mindsd_tensor kv_order;          // optional int64 [batch, kv_heads, kv_len]
  mindsd_tensor kv_lens;           // optional int64 [batch]; ordered keys past it are padding
  mindsd_tensor summary_gain;      // optional float32 [batch, kv_heads, summaries], added to their logits
};

// Sorts each head's first `count` tokens into groups of similar ones, by halving them along their principal axis.
struct mindsd_grouping {
  int64_t heads, tokens, size;
  int64_t count, group;
  int64_t dtype;
  int64_t threads;
  mindsd_thread_pool thread_pool;  // optional
  mindsd_tensor x;                 // [1, heads, tokens, size]
  mindsd_tensor metric;            // float32 [1, heads, size, size], symmetric: a difference d has length² dᵀ·M·d
  int64_t* order;                  // contiguous [heads, tokens], rearranged in place
};

// Cuts each head's ordered tokens into groups. Only the first `count` tokens count.
struct mindsd_moments {
  int64_t heads, tokens, size;
  int64_t count, group;
  int64_t dtype;
  int64_t threads;
  mindsd_thread_pool thread_pool;  // optional
  mindsd_tensor x, metric;         // as above; the metric is optional
  mindsd_tensor order;             // optional int64 [1, heads, tokens]
  float* means;                    // contiguous [heads, groups, size]
  float* distances;                // contiguous [heads, groups, group]: squared, from the mean
};

// How much each query row may have lost, as mindsd_kit/kernels/planning/risk describes.
struct mindsd_risk {
  int64_t batch, heads, kv_heads, tokens, size;
  int64_t q_block, kv_block, stretches, neighbours;
  int64_t dtype;
  int64_t threads;
  double scale;
  mindsd_thread_pool thread_pool;  // optional
  mindsd_tensor q, k;              // [batch, heads or kv_heads, tokens, size]
  mindsd_tensor lse;               // float32 [batch, heads, tokens]
  mindsd_tensor q_order;           // optional int64 [batch, heads, tokens]
  mindsd_tensor block_mask;        // uint8 [batch, heads, query blocks, key blocks]
  mindsd_tensor key_blocks;        // int64 [batch, kv_heads, tokens]; negative for padding
  mindsd_tensor keys;              // float32 [batch, kv_heads, stretches, size], with contiguous rows
  mindsd_tensor skipped;           // uint8 [batch, heads, query blocks, stretches]
  mindsd_tensor offsets;           // int64 [1, 1, neighbours]
  mindsd_tensor out;               // float32 [batch, heads, tokens]
};

struct mindsd_peak {
  int64_t tasks;
  int64_t threads;
  mindsd_thread_pool thread_pool;  // optional
  int64_t* multiply_adds;          // receives how many were done
};

MINDSD_API int64_t mindsd_abi_version(void);

// The name of the index-th instruction set that this processor runs, fastest first; null past the last.
MINDSD_API const char* mindsd_instruction_set(int64_t index);

MINDSD_API int64_t mindsd_block_sparse_attention(const mindsd_attention* call, int64_t instruction_set);

MINDSD_API int64_t mindsd_group_tokens(const mindsd_grouping* call, int64_t instruction_set);

MINDSD_API int64_t mindsd_group_moments(const mindsd_moments* call, int64_t instruction_set);

MINDSD_API int64_t mindsd_row_risks(const mindsd_risk* call, int64_t instruction_set);

MINDSD_API int64_t mindsd_multiply_adds(const mindsd_peak* call, int64_t instruction_set);
