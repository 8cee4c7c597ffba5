# setup.py picks the target, the archs and the compiler (tools/build/), and passes them in.
cmake_minimum_required(VERSION 3.21)
project(vllm_rocm LANGUAGES CXX)

set(VLLM_ROCM_TARGET sim CACHE STRING "hip, hip-host, cuda or sim")
set(VLLM_ROCM_ARCHS "" CACHE STRING "The archs to compile for")
set(VLLM_ROCM_GPU_COMPILER "" CACHE FILEPATH "clang++ or nvcc")
set(VLLM_ROCM_GPU_ROOT "" CACHE PATH "The folder that holds HIP's or CUDA's include/")
set(VLLM_ROCM_TORCH_DIR "" CACHE PATH "torch's package folder. Without it, only the kernels and the planners build")
option(VLLM_ROCM_WERROR "Treat warnings as errors" OFF)
option(VLLM_ROCM_SANITIZE "Build the simulator with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE -O2)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_SKIP_RPATH ON)  # torch is loaded before we are, and the one in sight may be a build environment's.

set(warnings -Wall -Wextra $<$<BOOL:${VLLM_ROCM_WERROR}>:-Werror>)
set(includes ${PROJECT_SOURCE_DIR}/csrc/rocm ${PROJECT_SOURCE_DIR}/csrc)
add_compile_options(${warnings})
include_directories(${includes})
if(VLLM_ROCM_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/rocm/*.cu)
file(GLOB plan_sources CONFIGURE_DEPENDS csrc/rocm/plan/*.cpp)
file(GLOB op_sources CONFIGURE_DEPENDS csrc/rocm/ops/*.cpp)
list(FILTER op_sources EXCLUDE REGEX "/queue_[a-z]+\\.cpp$")

add_library(planners OBJECT ${plan_sources})

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
Python_add_library(_plan MODULE WITH_SOABI csrc/python/plan_module.cpp)
target_include_directories(_plan SYSTEM PRIVATE ${VLLM_ROCM_PYBIND11_INCLUDE})
target_link_libraries(_plan PRIVATE planners)

# CMake's HIP language wants ROCm's device libraries, which these kernels don't use, so the compiler is called directly.
if(VLLM_ROCM_TARGET MATCHES "^hip")
  list(TRANSFORM VLLM_ROCM_ARCHS PREPEND --offload-arch= OUTPUT_VARIABLE arch_flags)
  # Code objects of version 5 load on ROCm 6.4 and on everything since.
  set(gpu_flags -x hip -nogpulib -nogpuinc -D__HIP_PLATFORM_AMD__ -idirafter ${VLLM_ROCM_GPU_ROOT}/include
      -include platform/hip_prelude.h -mcode-object-version=5 ${arch_flags} -fPIC -fvisibility=hidden ${warnings})
elseif(VLLM_ROCM_TARGET STREQUAL cuda)
  list(TRANSFORM VLLM_ROCM_ARCHS REPLACE "sm_(.+)" "-gencode=arch=compute_\\1,code=sm_\\1" OUTPUT_VARIABLE arch_flags)
  set(gpu_flags ${arch_flags} --expt-relaxed-constexpr -lineinfo -Xcompiler=-fPIC,-fvisibility=hidden
      $<$<BOOL:${VLLM_ROCM_WERROR}>:--Werror=all-warnings>)
endif()

if(NOT VLLM_ROCM_TARGET STREQUAL sim)
  list(TRANSFORM includes PREPEND -I OUTPUT_VARIABLE include_flags)
  foreach(source ${kernel_sources})
    get_filename_component(name ${source} NAME_WE)
    set(object ${PROJECT_BINARY_DIR}/kernels/${name}.o)
    add_custom_command(
      OUTPUT ${object}
      COMMAND ${VLLM_ROCM_GPU_COMPILER} ${gpu_flags} -std=c++20 -O3 ${include_flags} -MD -MF ${object}.d
              -c ${source} -o ${object}
      DEPENDS ${source}
      DEPFILE ${object}.d
      COMMENT "Compiling ${name}.cu for ${VLLM_ROCM_ARCHS}"
      COMMAND_EXPAND_LISTS VERBATIM)
    list(APPEND kernel_objects ${object})
  endforeach()
  add_custom_target(kernels ALL DEPENDS ${kernel_objects})
endif()

if(NOT VLLM_ROCM_TORCH_DIR)
  return()
endif()

add_library(_rocm_C MODULE csrc/rocm/torch_bindings.cpp csrc/rocm/platform/launch_log.cpp ${op_sources})
set_target_properties(_rocm_C PROPERTIES PREFIX "")
target_include_directories(_rocm_C SYSTEM PRIVATE ${VLLM_ROCM_TORCH_DIR}/include)
string(REPLACE ";" " " arch_names "${VLLM_ROCM_ARCHS}")
target_compile_definitions(_rocm_C PRIVATE TORCH_TARGET_VERSION=0x020a000000000000
                           VLLM_ROCM_TARGET="${VLLM_ROCM_TARGET}" VLLM_ROCM_ARCHS="${arch_names}")
# The stream getter lives in a GPU library that only libtorch.so leads to, hence --no-as-needed.
find_package(Threads REQUIRED)
target_link_directories(_rocm_C PRIVATE ${VLLM_ROCM_TORCH_DIR}/lib)
target_link_libraries(_rocm_C PRIVATE planners Threads::Threads -Wl,--no-as-needed torch torch_cpu -Wl,--as-needed)

if(VLLM_ROCM_TARGET STREQUAL sim)
  set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)
  target_sources(_rocm_C PRIVATE ${kernel_sources} csrc/rocm/ops/queue_sim.cpp csrc/sim/fiber.cpp csrc/sim/workgroup.cpp)
  # Kernels fill their pipelines' slots under conditions that the compiler can't match with their uses.
  set_source_files_properties(${kernel_sources} PROPERTIES COMPILE_OPTIONS
                              "-fno-strict-aliasing;$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>")
  return()
endif()

add_dependencies(_rocm_C kernels)
target_sources(_rocm_C PRIVATE ${kernel_objects} csrc/rocm/ops/queue_gpu.cpp csrc/rocm/platform/device.cpp)
target_include_directories(_rocm_C SYSTEM PRIVATE ${VLLM_ROCM_GPU_ROOT}/include)
if(VLLM_ROCM_TARGET STREQUAL cuda)
  find_library(cudart NAMES libcudart_static.a PATHS ${VLLM_ROCM_GPU_ROOT} PATH_SUFFIXES lib64 lib REQUIRED)
  target_sources(_rocm_C PRIVATE csrc/rocm/platform/runtime_cuda.cpp)
  target_link_libraries(_rocm_C PRIVATE ${cudart} ${CMAKE_DL_LIBS} rt -Wl,--exclude-libs,ALL)
else()
  # No HIP runtime is linked. At import, vllm_rocm/_hip_runtime.py binds the library to the one that torch loaded.
  target_sources(_rocm_C PRIVATE csrc/rocm/platform/runtime_hip.cpp)
  target_compile_definitions(_rocm_C PRIVATE __HIP_PLATFORM_AMD__)
endif()
