# Builds pydevsync._cpu and pydevsync._cuda, or for the tests the CUDA emulator. Nothing links torch.
cmake_minimum_required(VERSION 3.24)
project(pydevsync LANGUAGES NONE)

set(PYDEVSYNC_BUILD "auto" CACHE STRING "auto, none, cpu, cuda or emulator")
set(PYDEVSYNC_CPU_BUILD_ID "" CACHE STRING "Digest of the CPU module's sources")
set(PYDEVSYNC_CUDA_BUILD_ID "" CACHE STRING "Digest of the CUDA module's sources")
option(PYDEVSYNC_SANITIZE "Build the emulator with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
include(cmake/toolchains.cmake)

# The package reads this to say why a module is missing, since pip hides the build's output.
file(WRITE "${CMAKE_BINARY_DIR}/_build_report.txt"
     "${fix_report}cpu: ${cpu_report}\ncuda: ${cuda_report}\n")
install(FILES "${CMAKE_BINARY_DIR}/_build_report.txt" DESTINATION .)
if(NOT build_cpu)
  return()
endif()

find_package(pybind11 CONFIG REQUIRED)
include_directories(csrc)
# Without contraction, an expression rounds the same way wherever it is inlined.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-ffp-contract=off;-fno-math-errno>")

function(add_module name binding build_id)
  pybind11_add_module(${name} NO_EXTRAS ${binding} ${ARGN})
  set_source_files_properties(${binding} PROPERTIES COMPILE_DEFINITIONS "PDS_BUILD_ID=\"${build_id}\"")
  install(TARGETS ${name} LIBRARY DESTINATION .)
endfunction()

file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)

if(PYDEVSYNC_BUILD STREQUAL "emulator")
  set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
  add_module(_cuda csrc/cuda/module.cpp "" ${cuda_sources} csrc/emulator/fibers.cpp
             csrc/emulator/runtime.cpp)
  target_include_directories(_cuda PRIVATE pydevsync/testing/csrc)
  target_compile_definitions(_cuda PRIVATE PDS_EMULATOR)
  target_compile_options(_cuda PRIVATE -O1 -Wno-unknown-pragmas -fno-strict-aliasing
                                       $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  if(PYDEVSYNC_SANITIZE)
    set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
    set_source_files_properties(${cuda_sources} csrc/emulator/fibers.cpp
                                PROPERTIES COMPILE_OPTIONS "${sanitize};-O0")
    target_link_options(_cuda PRIVATE ${sanitize})
  endif()
  return()
endif()

add_module(_cpu csrc/cpu/module.cpp "${PYDEVSYNC_CPU_BUILD_ID}" csrc/cpu/host.cpp csrc/cpu/loss.cpp
           csrc/cpu/bulk.cpp csrc/cpu/tensors.cpp)

# Only these objects get instruction-set flags; csrc/cpu/host.cpp chooses among them at run time.
function(add_kernels isa)
  add_library(${isa} OBJECT csrc/cpu/kernels.cpp csrc/cpu/loss_along.cpp csrc/cpu/loss_across.cpp
                            csrc/cpu/loss_in_place.cpp csrc/cpu/token_statistics.cpp
                            csrc/cpu/divergence.cpp csrc/cpu/bulk_kernels.cpp
                            csrc/cpu/math_samples.cpp)
  target_compile_definitions(${isa} PRIVATE PDS_ISA=${isa})
  target_compile_options(${isa} PRIVATE -Wno-psabi ${ARGN})
  target_link_libraries(_cpu PRIVATE ${isa})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  target_compile_definitions(_cpu PRIVATE PDS_X86)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -DPDS_NEON)
  target_compile_definitions(_cpu PRIVATE PDS_ARM64)
endif()

if(build_cuda)
  add_module(_cuda csrc/cuda/module.cpp "${PYDEVSYNC_CUDA_BUILD_ID}" ${cuda_sources})
  target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(_cuda PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static
                                         CUDA_ARCHITECTURES "${cuda_architectures}")
endif()
