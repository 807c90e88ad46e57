// The C interface. No exception leaves it.
#include <lazuli.h>

#include <cstring>
#include <system_error>

#include "base/error.h"
#include "package/failure.h"
#include "package/forks.h"
#include "package/model.h"

struct lazuli_model : lazuli::package::Instance {
  using Instance::Instance;
};

namespace {

using lazuli::package::Access;
using lazuli::package::Failure;
using lazuli::package::ForkGuard;

struct LastError {
  const char* text = "";
  std::string storage;
};
thread_local LastError last_error;

lazuli_status failed(lazuli_status status, const char* text) noexcept {
  constexpr std::string_view kPrefix = "lazuli: ";
  try {
    last_error.storage = text + (std::string_view(text).starts_with(kPrefix) ? kPrefix.size() : 0);
    last_error.text = last_error.storage.c_str();
  } catch (const std::bad_alloc&) {
    last_error.text = "there is no memory left, even for the message";
  }
  return status;
}

lazuli_status guarded(const auto& work) noexcept {
  const ForkGuard guard;
  try {
    work();
    return LAZULI_OK;
  } catch (const Failure& error) {
    return failed(error.status, error.what());
  } catch (const lazuli::OutOfMemory& error) {
    return failed(LAZULI_NO_MEMORY, error.what());
  } catch (const std::bad_alloc&) {
    return failed(LAZULI_NO_MEMORY, "cannot allocate memory");
  } catch (const std::system_error& error) {
    failed(LAZULI_SYSTEM_ERROR, error.what());
    errno = error.code().value();
    return LAZULI_SYSTEM_ERROR;
  } catch (const std::exception& error) {
    return failed(LAZULI_UNSUPPORTED, error.what());  // The C library lacks an import.
  }
}

template <class T>
T& given(T* pointer, const char* name) {
  if (pointer == nullptr) throw Failure(LAZULI_BAD_ARGUMENT, name, " is NULL");
  return *pointer;
}

template <class T>
std::span<const T> list_of(const T* items, int32_t count, const char* name) {
  if (count < 0) throw Failure(LAZULI_BAD_ARGUMENT, "there cannot be ", count, " ", name);
  return {count == 0 ? nullptr : &given(items, name), static_cast<size_t>(count)};
}

lazuli_status open_model(const char* path, Access access, lazuli_model** model) {
  return guarded([&] {
    given(model, "model") = nullptr;
    *model = new lazuli_model(std::string(&given(path, "path")), access);
  });
}

}  // namespace

const char* lazuli_last_error() { return last_error.text; }

lazuli_status lazuli_open(const char* path, lazuli_model** model) {
  return open_model(path, Access::Copy, model);
}

lazuli_status lazuli_open_mapped(const char* path, lazuli_model** model) {
  return open_model(path, Access::Map, model);
}

lazuli_status lazuli_new_instance(const lazuli_model* model, lazuli_model** instance) {
  return guarded([&] {
    given(instance, "instance") = nullptr;
    auto made = std::make_unique<lazuli_model>(given(model, "model").model());
    made->set_threads(model->threads());
    *instance = made.release();
  });
}

void lazuli_close(lazuli_model* model) {
  const ForkGuard guard;
  delete model;
  lazuli::memory::trim();
}

int32_t lazuli_signature_count(const lazuli_model* model) {
  return model == nullptr ? 0 : lazuli::length(model->model()->file.index().signatures);
}

const lazuli_signature* lazuli_signature_at(const lazuli_model* model, int32_t number) {
  if (number < 0 || number >= lazuli_signature_count(model)) return nullptr;
  return &model->model()->listed(number);
}

lazuli_status lazuli_find_signature(const lazuli_model* model, const DLTensor* inputs,
                                    int32_t input_count, int32_t* number) {
  return guarded([&] {
    given(number, "number") =
        given(model, "model").model()->shapes_of(list_of(inputs, input_count, "inputs")).signature;
  });
}

const lazuli_range* lazuli_input_ranges(const lazuli_model* model, int32_t signature,
                                        int32_t input) {
  const lazuli_signature* listed = lazuli_signature_at(model, signature);
  if (listed == nullptr || input < 0 || input >= listed->input_count) return nullptr;
  return model->model()->listed_ranges(signature)[input].data();
}

lazuli_status lazuli_output_shape(const lazuli_model* model, const DLTensor* inputs,
                                  int32_t input_count, int32_t output, int64_t* shape,
                                  int32_t* ndim) {
  return guarded([&] {
    const lazuli::package::Model& shared = *given(model, "model").model();
    const auto ports = shared.outputs_for(shared.shapes_of(list_of(inputs, input_count, "inputs")));
    if (output < 0 || output >= lazuli::length(ports))
      throw Failure(LAZULI_BAD_ARGUMENT, "there are ", ports.size(), " outputs, so none is number ",
                    output);
    std::ranges::copy(ports[output].shape, &given(shape, "shape"));
    given(ndim, "ndim") = lazuli::length(ports[output].shape);
  });
}

lazuli_status lazuli_run(lazuli_model* model, const DLTensor* inputs, int32_t input_count,
                         const DLTensor* outputs, int32_t output_count) {
  return guarded([&] {
    given(model, "model")
        .run(list_of(inputs, input_count, "inputs"), list_of(outputs, output_count, "outputs"));
  });
}

lazuli_status lazuli_reset(lazuli_model* model) {
  return guarded([&] { given(model, "model").reset(); });
}

const lazuli_language* lazuli_language_of(const lazuli_model* model) {
  if (model == nullptr || !model->model()->listed_language) return nullptr;
  return &*model->model()->listed_language;
}

lazuli_status lazuli_logits(lazuli_model* model, const int32_t* tokens, int32_t count,
                            float* logits) {
  return guarded([&] {
    const size_t size = given(model, "model").model()->language().tokens;
    model->feed(list_of(tokens, count, "tokens"), {&given(logits, "logits"), size});
  });
}

lazuli_status lazuli_next_token(lazuli_model* model, const int32_t* tokens, int32_t count,
                                const lazuli_sampling* sampling, int32_t* token) {
  return guarded([&] {
    int32_t& next = given(token, "token");
    next = given(model, "model")
               .next_token(list_of(tokens, count, "tokens"),
                           sampling != nullptr ? *sampling : lazuli_sampling{});
  });
}

// The callback runs with no lock held, so it may fork, or use the instance.
lazuli_status lazuli_generate(lazuli_model* model, const int32_t* prompt, int32_t count,
                              int32_t max_tokens, const lazuli_sampling* sampling,
                              lazuli_on_token on_token, void* data) {
  std::vector<int32_t> tokens;
  lazuli_status status = guarded([&] {
    const auto text = list_of(prompt, count, "tokens");
    given(model, "model").check_prompt(text);
    if (on_token == nullptr) throw Failure(LAZULI_BAD_ARGUMENT, "on_token is NULL");
    if (max_tokens < 0) throw Failure(LAZULI_BAD_ARGUMENT, "max_tokens cannot be ", max_tokens);
    tokens.reserve(model->model()->language().context + size_t{1});
    tokens.assign(text.begin(), text.end());
  });
  for (int32_t made = 0; status == LAZULI_OK && made < max_tokens; ++made) {
    const lazuli::package::Language& language = model->model()->language();
    if (lazuli::length(tokens) > language.context) break;
    int32_t token = 0;
    status = lazuli_next_token(model, tokens.data(), lazuli::length(tokens), sampling, &token);
    if (status != LAZULI_OK || on_token(token, data) != 0 ||
        lazuli::contains(language.stops, token))
      break;
    tokens.push_back(token);
  }
  return status;
}

int64_t lazuli_tokens_fed(const lazuli_model* model) {
  return model == nullptr ? 0 : model->tokens_fed();
}

lazuli_status lazuli_set_threads(lazuli_model* model, int32_t threads) {
  return guarded([&] { given(model, "model").set_threads(threads); });
}

int32_t lazuli_threads(const lazuli_model* model) {
  return model == nullptr ? 0 : model->threads();
}

const char* lazuli_target(const lazuli_model* model) {
  return model == nullptr ? "" : model->model()->variant.name.c_str();
}

lazuli_status lazuli_inspect(const char* path, const char** text) {
  thread_local std::string kept;
  return guarded([&] {
    kept = lazuli::package::inspect(&given(path, "path"));
    given(text, "text") = kept.c_str();
  });
}
