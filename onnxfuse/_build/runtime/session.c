// A partition's session: its weights, and the state of the runs that are not under way.

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "library.h"
#include "run.h"

int fail(Error* error, ErrorKind kind, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(error->text, sizeof error->text, format, arguments);
  va_end(arguments);
  return kind;
}

int open_session(const Partition* partition, int gpu, Session** result, Error* error) {
  Session* session = calloc(1, sizeof(Session));
  if (!session) return fail(error, FAILURE, "out of memory");
  session->partition = partition, session->gpu = gpu;
  const int failure = device_open(session, error);
  if (failure) return free(session), failure;
  pthread_mutex_init(&session->lock, 0);
  *result = session;
  return 0;
}

void close_session(Session* session) {
  for (Run *run = session->idle, *next; run; run = next) {
    next = run->next_idle;
    device_close_run(run);
    free(run);
  }
  device_close(session);
  pthread_mutex_destroy(&session->lock);
  free(session);
}

// Fletcher's checksum of 32-bit words. Even and odd words are summed apart, which halves the time.
int check_weight(const Weight* weight, const void* bytes, Error* error) {
  uint64_t even = 0, odd = 0, sums = 0;
  for (const char *at = bytes, *end = at + weight->nbytes; at < end; at += 8) {
    uint32_t words[2];
    memcpy(words, at, 8);
    even += words[0], odd += words[1], sums += even + odd;
  }
  if (even + odd == weight->checksum[0] && 2 * sums - odd == weight->checksum[1]) return 0;
  return fail(error, FAILURE, "the weights are damaged, or are another build's: bytes %lld to %lld have the wrong checksum",
              weight->offset, weight->offset + weight->nbytes);
}

int load_weights(Session* session, const Host* host, Index nbytes, Error* error) {
  const void* weights = host->weights;
  if (nbytes < built_model.weight_bytes)
    return fail(error, FAILURE, "the weights are cut short, or are another build's: they have %lld bytes of %lld", nbytes,
                built_model.weight_bytes);
  if (__atomic_load_n(&session->given_weights, __ATOMIC_ACQUIRE) == weights) return 0;
  pthread_mutex_lock(&session->lock);
  const int failure = session->given_weights == weights ? 0 : device_load_weights(session, host, error);
  if (!failure) __atomic_store_n(&session->given_weights, weights, __ATOMIC_RELEASE);
  pthread_mutex_unlock(&session->lock);
  return failure;
}

// One allocation holds a run and all its arrays. With a null `run`, this only counts its bytes.
static size_t lay_out(Run* run, const Partition* partition) {
  const Capacity* most = &partition->capacity;
  size_t end = sizeof(Run);
#define ARRAY(name, count) (run ? run->name = (void*)((char*)run + end) : 0, end += (count) * sizeof *run->name)
  ARRAY(sizes, most->sizes), ARRAY(new_sizes, most->sizes), ARRAY(values, most->values);
  ARRAY(dispatch_values, most->dispatch_values), ARRAY(variants, most->dispatches);
  ARRAY(commands, most->commands), ARRAY(arguments, most->arguments), ARRAY(outputs, partition->output_count);
  ARRAY(nbytes, most->buffers), ARRAY(offsets, most->buffers), ARRAY(addresses, most->buffers), ARRAY(staged, most->buffers);
  ARRAY(signature_values, most->values), ARRAY(first_scratch, most->dispatches);
  return end;
}

Run* take_run(Session* session) {
  pthread_mutex_lock(&session->lock);
  Run* run = session->idle;
  if (run) session->idle = run->next_idle;
  pthread_mutex_unlock(&session->lock);
  if (!run && (run = calloc(1, lay_out(0, session->partition)))) lay_out(run, session->partition);
  return run;
}

void return_run(Session* session, Run* run) {
  pthread_mutex_lock(&session->lock);
  run->next_idle = session->idle, session->idle = run;
  pthread_mutex_unlock(&session->lock);
}
