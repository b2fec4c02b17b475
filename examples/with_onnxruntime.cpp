// Runs a built text encoder through ONNX Runtime's C++ API. Usage: with_onnxruntime DIR

#include <onnxruntime_cxx_api.h>

#include <cstdio>
#include <filesystem>
#include <vector>

int main(int argc, char** argv) try {
  if (argc != 2) return std::fprintf(stderr, "usage: %s DIR\n", argv[0]), 2;
  const auto folder = std::filesystem::absolute(argv[1]);

  Ort::Env environment;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary((folder / "libmodel.so").c_str());  // all that a built model adds
  Ort::Session session(environment, (folder / "model.onnx").c_str(), options);

  int64_t tokens[] = {101, 7592, 2088, 102};  // "hello world"
  int64_t mask[] = {1, 1, 1, 1}, types[] = {0, 0, 0, 0};
  const int64_t shape[] = {1, 4};
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  std::vector<Ort::Value> inputs;
  for (int64_t* data : {tokens, mask, types}) inputs.push_back(Ort::Value::CreateTensor(memory, data, 4, shape, 2));

  const char* input_names[] = {"input_ids", "attention_mask", "token_type_ids"};
  const char* output_names[] = {"last_hidden_state"};
  const auto outputs = session.Run(Ort::RunOptions(), input_names, inputs.data(), 3, output_names, 1);
  const float* hidden = outputs[0].GetTensorData<float>();
  std::printf("%.8g %.8g %.8g %.8g\n", hidden[0], hidden[1], hidden[2], hidden[3]);
} catch (const Ort::Exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
