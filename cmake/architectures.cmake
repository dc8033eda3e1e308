# Which GPUs to compile for, where the user has not said.

# Sets `result` for `cards`, such as 86;120, and for an nvcc that has the architectures `known`. Each entry
# gives machine code and PTX, which the driver compiles for any later card.
function(megatrain_choose_architectures result cards known)
  list(SORT known COMPARE NATURAL)
  set(chosen "")
  foreach(card IN LISTS cards)
    set(nearest "")
    foreach(architecture IN LISTS known)
      if(architecture LESS_EQUAL card)
        set(nearest ${architecture})
      endif()
    endforeach()
    if(NOT nearest)
      message(WARNING "This nvcc no longer compiles for your GPU (sm_${card}), so megatrain cannot use it. Name an "
                      "earlier CUDA Toolkit in CUDAToolkit_ROOT, or set MEGATRAIN_CUDA=OFF.")
    elseif(NOT nearest EQUAL card)
      message(WARNING "This nvcc does not know your GPU (sm_${card}), which therefore gets the PTX of sm_${nearest}. "
                      "A later CUDA Toolkit can build for it, with -DCMAKE_CUDA_ARCHITECTURES=${card}.")
    endif()
    list(APPEND chosen ${nearest})
  endforeach()
  if(NOT chosen)
    set(chosen 90)
    message(STATUS "megatrain: no usable GPU was found, so the kernels are for sm_90 and later. For an earlier "
                   "card, set CMAKE_CUDA_ARCHITECTURES: 80 serves all from Ampere on")
  endif()
  list(REMOVE_DUPLICATES chosen)
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()

# The same, for this machine's GPUs and the compiler `nvcc`.
function(megatrain_find_architectures result nvcc)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities RESULT_VARIABLE failed ERROR_QUIET)
  set(cards "")
  if(NOT failed)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${capabilities}")
    string(REPLACE "." "" cards "${cards}")
  endif()
  execute_process(COMMAND ${nvcc} --list-gpu-arch OUTPUT_VARIABLE listed RESULT_VARIABLE failed ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+" known "${listed}")
  if(failed) # Another compiler, which is taken to know them.
    set(known ${cards})
  endif()
  megatrain_choose_architectures(chosen "${cards}" "${known}")
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()
