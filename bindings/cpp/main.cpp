// Runs every test of the C++ binding.

#include "check.hpp"

static const char *running = "";

bool have_gpu() {
    const auto error = error_of(kf::driver_info);
    if (!error) return true;
    const char *required = std::getenv("KVFERRY_REQUIRE_GPU");
    if (required && std::string_view(required) == "1") give_up(running, 0, error->what());
    std::printf("skipped: %s needs a GPU\n", running);
    return false;
}

const std::filesystem::path &scratch() {
    static const std::filesystem::path folder = [] {
        std::string name = std::filesystem::temp_directory_path() / "kvferry-XXXXXX";
        CHECK(mkdtemp(name.data()));
        return name;
    }();
    return folder;
}

int main() {
    CHECK(!Test::all.empty());
    for (const auto &[name, run] : Test::all) {
        running = name;
        run();
    }
    std::filesystem::remove_all(scratch());
    std::printf("%zu tests ended with no failure\n", Test::all.size());
}
