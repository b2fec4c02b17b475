// Runs tests.build.support.linear through the C API, in several threads, and prints the sum of its output.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

#define ROWS 300

static const char* weights;
static float x[ROWS * 40];

static void check(const char* error) {
  if (error) puts(error), exit(1);
}

static void* serve(void* result) {
  model_session* session;
  check(model_open(&session, weights, 2));
  for (int rows = 0; rows <= ROWS; rows += 100) {
    const model_tensor input = {MODEL_FLOAT, 2, (const int64_t[]){rows, 40}, x};
    model_tensor output;
    check(model_run(session, &input, &output));
    *(double*)result = 0;
    for (int i = 0; i < output.shape[0] * output.shape[1]; ++i) *(double*)result += ((const float*)output.data)[i];
  }
  const model_tensor wrong = {MODEL_FLOAT, 2, (const int64_t[]){1, 39}, x};
  if (!model_run(session, &wrong, &(model_tensor){0})) check("a wrong shape was accepted");
  model_close(session);
  return 0;
}

int main(int count, char** arguments) {
  weights = arguments[1];
  for (int i = 0; i < ROWS * 40; ++i) x[i] = i % 7 - 3;
  pthread_t other;
  double sums[2];
  pthread_create(&other, 0, serve, sums + 1);
  serve(sums);
  pthread_join(other, 0);
  printf("%s %s %.9g %.9g\n", model_input_name(0), model_output_name(0), sums[0], sums[1]);
}
