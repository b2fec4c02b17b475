// Runs a built text encoder with no ONNX Runtime at all. Usage: with_c_api DIR/model.onnx.data

#include <stdio.h>

#include "model.h"

int main(int argc, char** argv) {
  if (argc != 2) return fprintf(stderr, "usage: %s DIR/model.onnx.data\n", argv[0]), 2;

  model_session* session;
  const char* error = model_open(&session, argv[1], 0);  // 0 is for a thread on each processor
  if (error) return fprintf(stderr, "%s\n", error), 1;

  const int64_t tokens[] = {101, 7592, 2088, 102};  // "hello world"
  const int64_t mask[] = {1, 1, 1, 1}, types[] = {0, 0, 0, 0}, shape[] = {1, 4};
  // In the model's order, which model_input_name gives.
  const model_tensor inputs[MODEL_INPUT_COUNT] = {
      {.type = MODEL_INT64, .rank = 2, .shape = shape, .data = tokens},
      {.type = MODEL_INT64, .rank = 2, .shape = shape, .data = mask},
      {.type = MODEL_INT64, .rank = 2, .shape = shape, .data = types},
  };
  model_tensor outputs[MODEL_OUTPUT_COUNT];  // the session owns their shapes and data

  if ((error = model_run(session, inputs, outputs))) {
    fprintf(stderr, "%s\n", error);
  } else {
    const float* hidden = outputs[0].data;
    printf("%.8g %.8g %.8g %.8g\n", hidden[0], hidden[1], hidden[2], hidden[3]);
  }
  model_close(session);
  return error != NULL;
}
