// Names, against the constants of the C header.

#include <cctype>
#include <fstream>
#include <sstream>

#include "check.hpp"

namespace {

/// Each of these spells what follows a constant's prefix, such as NOT_FOUND.
using Spelling = std::string (*)(std::string);

std::string unchanged(std::string words) { return words; }

std::string lower_case(std::string words) {
    for (char &letter : words) letter = char(std::tolower(letter));
    return words;
}

std::string camel_case(std::string words) {
    std::string joined, word;
    for (std::istringstream input(words); std::getline(input, word, '_');)
        joined += word[0] + lower_case(word.substr(1));
    return joined;
}

const std::filesystem::path header = std::filesystem::path(__FILE__).parent_path() / "../../include/kvferry.h";

template <class Enum>
void check_names(const std::string &prefix, Spelling spell) {
    int seen = 0;
    std::ifstream input(header);
    for (std::string line; std::getline(input, line);) {
        std::string directive, constant;
        int value = 0;
        std::istringstream(line) >> directive >> constant >> value;
        if (directive != "#define" || constant.rfind(prefix, 0) != 0) continue;
        const std::string name = kf::to_string(Enum(value));
        if (name != spell(constant.substr(prefix.size())))
            give_up(__FILE__, __LINE__, (constant + " is named " + name).c_str());
        seen++;
    }
    CHECK(seen > 0);
}

/// As a program may have written it before the binding had one.
std::string to_string(kf::Tier) { return "the program's own"; }

}  // namespace

TEST(every_constant_of_the_header_has_its_name) {
    if (!std::filesystem::exists(header)) {
        CHECK(!std::getenv("KVFERRY_NO_SKIP"));
        std::puts("skipped: the test of names reads the header, so it needs the root of a checkout");
        return;
    }
    check_names<kf::Status>("KVF_ERROR_", camel_case);
    check_names<kf::Dtype>("KVF_DTYPE_", unchanged);
    check_names<kf::Tier>("KVF_TIER_", lower_case);
    check_names<kf::Codec>("KVF_CODEC_", lower_case);
    check_names<kf::Route>("KVF_ROUTE_", lower_case);
    check_names<kf::BlockState>("KVF_BLOCK_", lower_case);
    check_names<kf::Axis>("KVF_AXIS_", lower_case);
    check_names<kf::Counter>("KVF_COUNTER_", lower_case);
    check_names<kf::LogLevel>("KVF_LOG_", lower_case);
    check_names<kf::Kind>("KVF_KIND_", lower_case);
    check_names<kf::BatchMode>("KVF_BATCH_MODE_", lower_case);
    check_names<kf::Form>("KVF_FORM_", lower_case);
    check_names<kf::Access>("KVF_ACCESS_", lower_case);
    check_names<kf::KeyEventKind>("KVF_KEY_", lower_case);
}

TEST(other_values_have_names_too) {
    CHECK(kf::to_string(kf::Status::ok) == "Ok");
    CHECK(kf::to_string(kf::Tier::any) == "any" && kf::to_string(kf::Route::any) == "any");
    CHECK(kf::to_string(kf::Route(99)) == "Route(99)" && kf::to_string(kf::Status(-1)) == "Status(-1)");
}

TEST(a_programs_own_to_string_still_wins) {
    CHECK(to_string(kf::Tier::pinned) == "the program's own");
    CHECK(to_string(kf::Route::ring) == "ring");
}
