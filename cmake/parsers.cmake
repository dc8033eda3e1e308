# The three header-only parsers of the command: CLI11, nlohmann/json and toml++. An installed one is used, and one that
# is missing is downloaded from its makers.
include(FetchContent)
if(POLICY CMP0135)
  cmake_policy(SET CMP0135 NEW) # Unpacked files get the present time.
endif()

# Sets `result` to the include folder of a release. `package` is the name that Debian and Ubuntu have for it.
function(fetch_headers result name package url hash)
  message(STATUS "megatrain: ${name} is not installed, so it is downloaded. Without a way to ${url}, install it (on "
                 "Debian and Ubuntu: sudo apt install ${package}), or name its prefix in CMAKE_PREFIX_PATH")
  # The folder `include` has no CMakeLists.txt, so nothing of the release is built or installed.
  FetchContent_Declare(${name} URL ${url} URL_HASH SHA256=${hash} SOURCE_SUBDIR include)
  FetchContent_MakeAvailable(${name})
  set(${result} ${${name}_SOURCE_DIR}/include PARENT_SCOPE)
endfunction()

function(add_imported_headers target folder)
  add_library(${target} INTERFACE IMPORTED)
  target_include_directories(${target} INTERFACE ${folder})
endfunction()

find_package(CLI11 2.1 QUIET)
if(NOT CLI11_FOUND)
  fetch_headers(folder cli11 libcli11-dev https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz
                f2d893a65c3b1324c50d4e682c0cdc021dd0477ae2c048544f39eed6654b699a)
  add_imported_headers(CLI11::CLI11 ${folder})
endif()

find_package(nlohmann_json 3 QUIET)
if(NOT nlohmann_json_FOUND)
  fetch_headers(folder nlohmann_json nlohmann-json3-dev
                https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz
                d6c65aca6b1ed68e7a182f4757257b107ae403032760ed6ef121c9d55e81757d)
  add_imported_headers(nlohmann_json::nlohmann_json ${folder})
endif()

find_path(MEGATRAIN_TOML_INCLUDE_DIR toml++/toml.h DOC "The include folder of toml++ 3")
if(NOT MEGATRAIN_TOML_INCLUDE_DIR)
  fetch_headers(MEGATRAIN_TOML_INCLUDE_DIR tomlplusplus libtomlplusplus-dev
                https://github.com/marzer/tomlplusplus/archive/refs/tags/v3.4.0.tar.gz
                8517f65938a4faae9ccf8ebb36631a38c1cadfb5efa85d9a72e15b9e97d25155)
endif()
