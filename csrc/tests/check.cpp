#include "tests/check.h"

#include <map>
#include <string>

namespace shmloader::testing {
namespace {

auto& tests() {
  static std::map<std::string, void (*)()> by_name;
  return by_name;
}

}  // namespace

bool enrol(const char* name, void (*body)()) {
  if (!tests().emplace(name, body).second) fail(name, 0, "no two tests have one name");
  return true;
}

}  // namespace shmloader::testing

int main(int argc, char** argv) {
  const auto& tests = shmloader::testing::tests();
  const auto test = argc == 2 ? tests.find(argv[1]) : tests.end();
  if (test == tests.end()) {
    std::fprintf(stderr, "usage: %s TEST, which is one of\n", argv[0]);
    for (const auto& [name, body] : tests) std::fprintf(stderr, "  %s\n", name.c_str());
    return EXIT_FAILURE;
  }
  test->second();
}
