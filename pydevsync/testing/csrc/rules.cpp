// Implements CUDA's rules around an operator's kernel, with torch's own error messages.
#include "rules.h"

#include <map>
#include <set>

#include "tensors.h"

namespace pydevsync::testing {
namespace {

// CUDA takes a 0-dim CPU tensor as a number, but never as a label, an index or part of a list.
bool takes_cpu_scalar(const c10::OperatorHandle& op, const c10::Argument& parameter) {
  static const std::set<std::string> kNever{"target", "index", "indices", "weight", "tensors"};
  return !is_written(parameter) &&
         (op.hasTag(at::Tag::pointwise) || !kNever.count(parameter.name()) ||
          op.schema().name().starts_with("aten::lerp"));
}

// These read their 0-dim `value` with item(), so it may be on any device.
bool reads_value_on_host(const std::string& name) {
  return name == "aten::fill_" || name == "aten::masked_fill_" || name == "aten::index_fill_";
}

// Throws the error for operands on different devices. torch words this error in three ways, by the
// kind of operator.
[[noreturn]] void refuse_mixed(const c10::OperatorHandle& op, const c10::Argument& parameter,
                               c10::ArrayRef<c10::IValue> args, c10::Device common,
                               c10::Device other) {
  const std::string& name = op.schema().name();
  TORCH_CHECK(kIsCuda && !op.hasTag(at::Tag::pointwise),
              "Expected all tensors to be on the same device, but found at least two devices, ",
              common, " and ", other, "! (in ", name, ")");
  TORCH_CHECK(name != "aten::convolution" || common.type() == other.type(), "Input type (",
              args[0].toTensor().toString(), ") and ", parameter.name(), " type (",
              args[parameter.name() == "bias" ? 2 : 1].toTensor().toString(),
              ") should be the same");
  TORCH_CHECK(false, "Expected all tensors to be on the same device, but got ", parameter.name(),
              " is on ", other, ", different from other tensors on ", common,
              " (when checking argument in method wrapper_CUDA__", name.substr(name.rfind(':') + 1),
              ")");
}

// Returns the multiply-adds behind `output`, the result of a convolution or its gradient.
int64_t convolution_size(const at::Tensor& input, const at::Tensor& weight,
                         const at::Tensor& output, bool transposed) {
  if (weight.numel() == 0) return 0;
  return (transposed ? input : output).numel() * (weight.numel() / weight.size(0));
}

}  // namespace

// Index tensors of advanced indexing may also be on the CPU.
c10::Device common_device(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> args) {
  const std::string& name = op.schema().name();
  std::optional<c10::Device> common;
  for (size_t i = 0; i < args.size(); ++i) {
    const c10::Argument& parameter = op.schema().arguments()[i];
    if (args[i].isDevice() && !common) {
      common = c10::Device(kDeviceType, index_of(args[i].toDevice()));
    }
    map_tensors(args[i], [&](const at::Tensor& t) {
      if (args[i].isOptionalTensorList()) {
        TORCH_CHECK(t.is_cpu() || t.device() == common,
                    "indices should be either on cpu or on the ",
                    "same device as the indexed tensor (", common.value_or(at::kCPU), ")");
        return t;
      }
      if (t.dim() == 0 && t.is_cpu() && takes_cpu_scalar(op, parameter)) return t;
      if (t.dim() == 0 && parameter.name() == "value" && reads_value_on_host(name)) {
        if (t.device() != common) t.item();  // called for its wait, which the model records
        return t;
      }
      if (!common) common = t.device();
      if (common != t.device()) refuse_mixed(op, parameter, args, *common, t.device());
      return t;
    });
  }
  return common.value_or(c10::Device(kDeviceType, index_of(kDeviceType)));
}

bool host_waits(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> args) {
  const std::string& name = op.schema().name();
  if (name == "aten::index" || name == "aten::_index_put_impl_") {
    bool has_device_mask = false;
    map_tensors(args[1], [&](const at::Tensor& t) {
      if (!t.is_cpu() && t.scalar_type() == at::kBool) has_device_mask = true;
      return t;
    });
    // Assigning one value becomes masked_fill_.
    return has_device_mask && (name == "aten::index" || args[2].toTensor().numel() > 1);
  }
  if (name == "aten::repeat_interleave") return args[1].isNone();
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

int64_t multiply_adds(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> args,
                      c10::ArrayRef<c10::IValue> results) {
  // The position of each product's left operand. The right one follows it.
  static const std::map<std::string, int> kProducts{{"aten::mm", 0},
                                                    {"aten::bmm", 0},
                                                    {"aten::dot", 0},
                                                    {"aten::_int_mm", 0},
                                                    {"aten::addmm", 1},
                                                    {"aten::addmm_", 1},
                                                    {"aten::baddbmm", 1},
                                                    {"aten::baddbmm_", 1},
                                                    {"aten::addbmm", 1},
                                                    {"aten::addbmm_", 1},
                                                    {"aten::addmv", 1},
                                                    {"aten::addmv_", 1},
                                                    {"aten::_addmm_activation", 1}};
  const std::string& name = op.schema().name();
  if (const auto product = kProducts.find(name); product != kProducts.end()) {
    const at::Tensor& left = args[product->second].toTensor();
    const at::Tensor& right = args[product->second + 1].toTensor();
    return left.numel() * (right.dim() > 1 ? right.size(-1) : 1);
  }
  if (name == "aten::convolution") {
    return convolution_size(args[0].toTensor(), args[1].toTensor(), results[0].toTensor(),
                            args[6].toBool());
  }
  if (name == "aten::convolution_backward") {
    const c10::List<bool> output_mask = args[10].toBoolList();
    int gradients = 0;
    if (output_mask[0]) ++gradients;  // of the input
    if (output_mask[1]) ++gradients;  // of the weight
    return gradients * convolution_size(args[1].toTensor(), args[2].toTensor(), args[0].toTensor(),
                                        args[7].toBool());
  }
  return 0;
}

}  // namespace pydevsync::testing
