/* Runs a model that lazuli.package has compiled. A package holds machine code: trust it as you
 * would a shared library. Every function may be called from any thread. A fork waits for the calls
 * that are under way, and its child may go on using every instance. */
#ifndef LAZULI_H
#define LAZULI_H

#include <stdint.h>

/* Tensors are DLPack's. If its header has another path than this, include it first. */
#if !defined(DLPACK_DLPACK_H_) && defined(__has_include)
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using,performance-enum-size): this is C. */
#ifndef DLPACK_DLPACK_H_
typedef enum { kDLCPU = 1 } DLDeviceType;
typedef enum {
  kDLInt = 0,
  kDLUInt = 1,
  kDLFloat = 2,
  kDLBfloat = 4,
  kDLComplex = 5,
  kDLBool = 6
} DLDataTypeCode;
typedef struct {
  DLDeviceType device_type;
  int32_t device_id;
} DLDevice;
typedef struct {
  uint8_t code, bits;
  uint16_t lanes;
} DLDataType;
typedef struct {
  void* data;
  DLDevice device;
  int32_t ndim;
  DLDataType dtype;
  int64_t* shape;
  int64_t* strides; /* In elements. NULL stands for row-major. */
  uint64_t byte_offset;
} DLTensor;
#endif

typedef enum {
  LAZULI_OK = 0,
  LAZULI_BAD_ARGUMENT = 1, /* Such as a shape or a type that the package does not take. */
  LAZULI_BAD_INDEX = 2,    /* An index is out of range, or an integer divisor is 0. */
  LAZULI_BAD_FILE = 3,     /* It is no package, or is truncated or damaged. */
  LAZULI_UNSUPPORTED = 4,  /* It is for another processor, or from a later release. */
  LAZULI_NO_MEMORY = 5,
  LAZULI_SYSTEM_ERROR = 6 /* Such as a file that cannot be read. errno has the cause. */
} lazuli_status;

/* An instance of a package, with its own threads and state. It runs one call at a time. */
typedef struct lazuli_model lazuli_model;

/* The shapes of one example. Its tensors are row-major, with strides that say so, and have no data:
 * copy one, and set that. Where lazuli_input_ranges allows, point it at a shape of your own too;
 * these strides go on standing for row-major. */
typedef struct {
  int32_t input_count, output_count;
  const DLTensor* inputs;
  const DLTensor* outputs;
  const char* const* input_names;
  const char* const* output_names;
  const uint8_t* writes_input; /* For each input, whether the model changes it. */
  const char* structure;       /* JSON: how Python nests the arguments and the result. */
} lazuli_signature;

/* The sizes that a dimension may have: min, min + step and so on, up to max. */
typedef struct {
  int64_t min, max, step;
  /* NULL if it is fixed. Dimensions of one name must be equally many steps from their least. */
  const char* name;
} lazuli_range;

/* No tensor of a package has more dimensions. */
#define LAZULI_MAX_NDIM 64

/* What lazuli.package_language_model has written. */
typedef struct {
  int32_t context;    /* The most tokens that it can be given. */
  int32_t vocabulary; /* Tokens are numbered from 0, and each has a logit. */
  int32_t stop_count;
  const int32_t* stops; /* The tokens that end a text. */
} lazuli_language;

/* How a token is chosen. A 0 turns an option off, so all zeros, or NULL, is greedy decoding. */
typedef struct {
  float temperature; /* Above 0, it samples. */
  int32_t top_k;
  float top_p;
  float repetition_penalty;
  uint64_t seed; /* A draw depends only on this, the logits and the number of tokens so far. */
} lazuli_sampling;

/* Hears of each new token. It returns 0 to go on. */
typedef int (*lazuli_on_token)(int32_t token, void* data);
/* NOLINTEND(modernize-use-using,performance-enum-size) */

#pragma GCC visibility push(default)

/* Why the calling thread's last call failed. It is valid until the next one fails. */
const char* lazuli_last_error(void);

/* Reads the file, and checks it. Whatever happens to the file afterwards changes nothing. */
lazuli_status lazuli_open(const char* path, lazuli_model** model);
/* Maps the weights instead, so that processes share them, and unused ones take no memory. While it
 * is open the file may be renamed over or removed, but must not be written or truncated. */
lazuli_status lazuli_open_mapped(const char* path, lazuli_model** model);
/* Another instance on the same weights and kernels, with the state that was packaged. */
lazuli_status lazuli_new_instance(const lazuli_model* model, lazuli_model** instance);
/* No other call may be using the instance. NULL is allowed. */
void lazuli_close(lazuli_model* model);

/* Signatures are numbered from 0, in the order of the examples, and live as long as the instance.
 */
int32_t lazuli_signature_count(const lazuli_model* model);
/* NULL if there is no such number. */
const lazuli_signature* lazuli_signature_at(const lazuli_model* model, int32_t number);
/* The number of the signature that takes inputs of these shapes and types. */
lazuli_status lazuli_find_signature(const lazuli_model* model, const DLTensor* inputs,
                                    int32_t input_count, int32_t* number);

/* One for each dimension of an input, which live as long as the instance. NULL if there is no such
 * signature or input. */
const lazuli_range* lazuli_input_ranges(const lazuli_model* model, int32_t signature,
                                        int32_t input);
/* The shape that an output has for inputs of these shapes and types, which need no data. `shape`
 * has room for LAZULI_MAX_NDIM. */
lazuli_status lazuli_output_shape(const lazuli_model* model, const DLTensor* inputs,
                                  int32_t input_count, int32_t output, int64_t* shape,
                                  int32_t* ndim);

/* Writes the outputs, into the caller's memory. Any strides will do, but others than row-major cost
 * a copy. A tensor that is written must not overlap another, or itself. After a failure the state
 * and the inputs are as they were. */
lazuli_status lazuli_run(lazuli_model* model, const DLTensor* inputs, int32_t input_count,
                         const DLTensor* outputs, int32_t output_count);
/* Returns the buffers that the model writes to the values that were packaged. */
lazuli_status lazuli_reset(lazuli_model* model);

/* NULL unless the package is a language model. */
const lazuli_language* lazuli_language_of(const lazuli_model* model);
/* The next three take all of a text so far, such as a whole conversation. The instance keeps the
 * keys and values of its last text, and feeds only what follows the start that the two share.
 *
 * Continues a text until it has made a stop token or max_tokens, on_token returns other than 0, or
 * the context is full. on_token hears of the stop token too, and may call any function here but
 * lazuli_close. */
lazuli_status lazuli_generate(lazuli_model* model, const int32_t* prompt, int32_t count,
                              int32_t max_tokens, const lazuli_sampling* sampling,
                              lazuli_on_token on_token, void* data);
/* One turn of that loop. */
lazuli_status lazuli_next_token(lazuli_model* model, const int32_t* tokens, int32_t count,
                                const lazuli_sampling* sampling, int32_t* token);
/* The next token's logits, for a choice of your own. There is room for the vocabulary. */
lazuli_status lazuli_logits(lazuli_model* model, const int32_t* tokens, int32_t count,
                            float* logits);
/* How many tokens have gone through the instance, and were not found in its cache. */
int64_t lazuli_tokens_fed(const lazuli_model* model);

/* The calling thread counts as one. */
lazuli_status lazuli_set_threads(lazuli_model* model, int32_t threads);
int32_t lazuli_threads(const lazuli_model* model);
/* Which of the file's targets it runs. */
const char* lazuli_target(const lazuli_model* model);

/* Checks a whole file, for any processor, and describes it. The text is valid until the calling
 * thread's next call of this function. */
lazuli_status lazuli_inspect(const char* path, const char** text);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
