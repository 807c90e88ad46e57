/* every_size FILE runs a package from one vector of floats to another on 0, 1, 2 and so on, for
 * each size that it takes, and for the next. */
#include <lazuli.h>
#include <stdio.h>

enum { kMost = 100 };

int main(int argc, char** argv) {
  lazuli_model* model;
  if (argc != 2 || lazuli_open(argv[1], &model) != LAZULI_OK) return 1;
  if (lazuli_input_ranges(model, 0, 1) != NULL || lazuli_language_of(model) != NULL) return 2;
  const lazuli_range range = lazuli_input_ranges(model, 0, 0)[0];
  printf("%s from %d to %d by %d\n", range.name, (int)range.min, (int)range.max, (int)range.step);

  float numbers[kMost], results[kMost];
  for (int i = 0; i < kMost; ++i) numbers[i] = (float)i;
  int64_t size, shape[LAZULI_MAX_NDIM];
  DLTensor input = lazuli_signature_at(model, 0)->inputs[0];
  DLTensor output = lazuli_signature_at(model, 0)->outputs[0];
  input.data = numbers, input.shape = &size;
  output.data = results, output.shape = shape;
  for (size = range.min; lazuli_output_shape(model, &input, 1, 0, shape, &output.ndim) == LAZULI_OK;
       size += range.step) {
    if (lazuli_run(model, &input, 1, &output, 1) != LAZULI_OK) return 3;
    printf("%d:", (int)size);
    for (int i = 0; i < shape[0]; ++i) printf(" %g", results[i]);
    printf("\n");
  }
  puts(lazuli_last_error());
  lazuli_close(model);
  return 0;
}
