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
typedef enum { kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLBool = 6 } DLDataTypeCode;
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

/* One set of shapes that a package takes. Its tensors are row-major, with strides that say so, and
 * have no data: copy one, and set that. */
typedef struct {
  int32_t input_count, output_count;
  const DLTensor* inputs;
  const DLTensor* outputs;
  const char* const* input_names;
  const char* const* output_names;
  const uint8_t* writes_input; /* For each input, whether the model changes it. */
  const char* structure;       /* JSON: how Python nests the arguments and the result. */
} lazuli_signature;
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

/* Writes the outputs, into the caller's memory. Any strides will do, but others than row-major cost
 * a copy. A tensor that is written must not overlap another, or itself. After a failure the state
 * and the inputs are as they were. */
lazuli_status lazuli_run(lazuli_model* model, const DLTensor* inputs, int32_t input_count,
                         const DLTensor* outputs, int32_t output_count);
/* Returns the buffers that the model writes to the values that were packaged. */
lazuli_status lazuli_reset(lazuli_model* model);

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
