// Runs a build of the kernels on memory that mirror.py has filled: driver LIBRARY DESCRIPTOR BYTES.
//
// It prints the address at which it maps that memory, and the build's signatures. Then each line that it reads is a
// program: kernels' names, each with the offset and the size of its struct. It prints an empty line when that has run.
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <sstream>
#include <string>

template <class Result, class... Arguments>
Result call(void* library, const char* name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(library, name))(arguments...);
}

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::cerr << dlerror() << std::endl, 1;
  void* memory = mmap(nullptr, std::atol(arguments[3]), PROT_READ | PROT_WRITE, MAP_SHARED, std::atoi(arguments[2]), 0);
  if (memory == MAP_FAILED) return 1;
  std::cout << reinterpret_cast<uintptr_t>(memory) << std::endl;
  std::cout << call<const char*>(library, "baton_signatures") << std::endl;

  int64_t claim = 0, threads = 3, workers = 1, self = 0;
  void* pool = call<void*>(library, "baton_pool_new", threads, &claim, workers, self);
  for (std::string line; std::getline(std::cin, line);) {
    void* program = call<void*>(library, "baton_program_new");
    std::istringstream words(line);
    std::string kernel;
    for (int64_t offset, size; words >> kernel >> offset >> size;) {
      const char* fields = static_cast<char*>(memory) + offset;
      const bool known = kernel == "move_blocks"
                             ? call<bool>(library, "baton_run_inline", kernel.c_str(), fields, size)
                             : call<bool>(library, "baton_program_append", program, kernel.c_str(), fields, size);
      if (!known) return std::cerr << "cannot call " << kernel << std::endl, 1;
    }
    call<void>(library, "baton_pool_run", pool, program);
    call<void>(library, "baton_program_free", program);
    std::cout << std::endl;
  }
  call<void>(library, "baton_pool_free", pool);
}
