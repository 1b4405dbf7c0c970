// Implements a generator for each kind of virtual device.
#include "generators.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <cstring>

#include "devices.h"

namespace pydevsync::testing {
namespace {

#ifdef PDS_CUDA
// Like CUDA's generator, it is a seed and an offset, and its state is their 16 bytes. Each operator
// draws from a CPU generator that is seeded with a hash of the two, so the numbers are not the
// CPU's, as a real GPU's are not.
struct Generator final : c10::GeneratorImpl {
  struct State {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  } state;

  explicit Generator(c10::DeviceIndex device)
      : GeneratorImpl({kDeviceType, device}, c10::DispatchKeySet(kDispatchKey)) {}
  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state.seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return state.seed;
  }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state.offset = offset;
  }
  uint64_t get_offset() const override { return state.offset; }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    const size_t size = bytes.numel();
    TORCH_CHECK(size == sizeof state || size == sizeof state.seed, "RNG state is wrong size");
    state = {};
    std::memcpy(&state, bytes.data(), size);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof state}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  GeneratorImpl* clone_impl() const override {
    auto* clone = new Generator(device_.index());
    clone->state = state;
    return clone;
  }

  // Applies the finalizer of SplitMix64.
  static uint64_t mix(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
  }

  // Returns the CPU generator for one operator, and advances the offset.
  at::Generator next_host() {
    const std::lock_guard lock(mutex_);
    state.offset += 4;
    return at::detail::createCPUGenerator(mix(mix(state.seed) + state.offset));
  }
};

// Python makes them, so that torch.cuda.default_generators holds the same ones.
at::Generator* const default_generators = new at::Generator[kMaxDevices];

#else
// It gives the numbers of a CPU generator with the same seed.
struct Generator final : c10::GeneratorImpl {
  at::Generator host = at::detail::createCPUGenerator();

  explicit Generator(c10::DeviceIndex device)
      : GeneratorImpl({kDeviceType, index_of({kDeviceType, device})},
                      c10::DispatchKeySet(kDispatchKey)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    host.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  GeneratorImpl* clone_impl() const override {
    auto* clone = new Generator(device_.index());
    clone->host = host.clone();
    return clone;
  }

  at::Generator next_host() { return host; }
};
#endif

}  // namespace

at::Generator new_generator(c10::DeviceIndex device) {
  return at::make_generator<Generator>(device);
}

#ifdef PDS_CUDA
const at::Generator& default_generator(c10::DeviceIndex device) {
  const at::Generator& generator = default_generators[index_of({kDeviceType, device})];
  TORCH_CHECK(generator.defined(), "CUDA is not initialized: call torch.cuda.init() first.");
  return generator;
}

PDS_EXPORT void pds_set_default_generator(c10::GeneratorImpl* generator) {
  default_generators[generator->device().index()] =
      at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}
#else
const at::Generator& default_generator(c10::DeviceIndex) {
  return at::detail::getDefaultCPUGenerator();
}
#endif

at::Generator host_generator(const std::optional<at::Generator>& generator, c10::Device device) {
  if (!generator || !generator->defined()) {
    const at::Generator& fallback = default_generator(device.index());
    return kIsCuda ? fallback.get<Generator>()->next_host() : fallback;
  }
  const c10::DeviceType expected = kIsCuda ? device.type() : kDeviceType;
  TORCH_CHECK(generator->device().type() == expected, "Expected a '", expected,
              "' device type for generator but found '", generator->device().type(), "'");
  return generator->get<Generator>()->next_host();
}

}  // namespace pydevsync::testing
