/* generate_tokens FILE COUNT TOKEN... continues a text with a packaged language model, and prints
 * up to COUNT new tokens as they come. package_chat.py writes such a file.
 *
 *   export PKG_CONFIG_PATH=$(python -m lazuli_runtime prefix)/lib/pkgconfig
 *   cc generate_tokens.c -o generate_tokens $(pkg-config --cflags --libs lazuli)
 *
 * It is greedy, unless TEMPERATURE is set. SEED then chooses the text. */
#include <lazuli.h>
#include <stdio.h>
#include <stdlib.h>

static void check(lazuli_status status) {
  if (status == LAZULI_OK) return;
  fprintf(stderr, "%s\n", lazuli_last_error());
  exit(1);
}

static double setting(const char* name) {
  const char* text = getenv(name);
  return text == NULL ? 0 : strtod(text, NULL);
}

static int print_token(int32_t token, void* stream) {
  return fprintf(stream, "%d\n", (int)token) < 0 || fflush(stream) != 0;
}

int main(int argc, char** argv) {
  if (argc < 4) {
    fprintf(stderr, "usage: %s FILE COUNT TOKEN...\n", argv[0]);
    return 2;
  }
  const int32_t length = argc - 3;
  int32_t* prompt = malloc(length * sizeof(int32_t));
  if (prompt == NULL) return 1;
  for (int i = 0; i < length; ++i) prompt[i] = (int32_t)strtol(argv[3 + i], NULL, 10);

  lazuli_model* model;
  check(lazuli_open_mapped(argv[1], &model));
  const lazuli_sampling sampling = {.temperature = (float)setting("TEMPERATURE"),
                                    .seed = (uint64_t)setting("SEED")};
  const int32_t count = (int32_t)strtol(argv[2], NULL, 10);
  check(lazuli_generate(model, prompt, length, count, &sampling, print_token, stdout));
  lazuli_close(model);
  free(prompt);
  return 0;
}
