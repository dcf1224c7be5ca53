package kvferry_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	. "kvferry"
)

// constants gives the values of the C header's constants with a prefix, by the rest of their names.
func constants(t *testing.T, prefix string) map[string]int {
	header, err := os.ReadFile("../../include/kvferry.h")
	if errors.Is(err, fs.ErrNotExist) && os.Getenv("KVFERRY_NO_SKIP") != "1" {
		t.Skip("skipped: it reads the header, so it needs a checkout")
	}
	check(err)
	values := map[string]int{}
	for _, found := range regexp.MustCompile(`#define `+prefix+`(\w+) (.*)`).FindAllStringSubmatch(string(header), -1) {
		values[found[1]] = must(strconv.Atoi(found[2]))
	}
	if len(values) == 0 {
		t.Fatalf("the header has no constant that starts with %s", prefix)
	}
	return values
}

type named interface {
	~int32 | ~uint32
	fmt.Stringer
}

func checkNames[T named](t *testing.T, prefix string, spell func(string) string) {
	for rest, value := range constants(t, prefix) {
		if got, want := T(value).String(), spell(rest); got != want {
			t.Errorf("%s%s is named %s, want %s", prefix, rest, got, want)
		}
	}
}

func camelCase(words string) string {
	joined := ""
	for _, word := range strings.Split(words, "_") {
		joined += word[:1] + strings.ToLower(word[1:])
	}
	return joined
}

func TestEveryConstantOfTheHeaderHasItsName(t *testing.T) {
	checkNames[Status](t, "KVF_ERROR_", camelCase)
	checkNames[Dtype](t, "KVF_DTYPE_", strings.ToUpper)
	checkNames[Tier](t, "KVF_TIER_", strings.ToLower)
	checkNames[Codec](t, "KVF_CODEC_", strings.ToLower)
	checkNames[Route](t, "KVF_ROUTE_", strings.ToLower)
	checkNames[BlockState](t, "KVF_BLOCK_", strings.ToLower)
	checkNames[Axis](t, "KVF_AXIS_", strings.ToLower)
	checkNames[Counter](t, "KVF_COUNTER_", strings.ToLower)
	checkNames[LogLevel](t, "KVF_LOG_", strings.ToLower)
	checkNames[Kind](t, "KVF_KIND_", strings.ToLower)
	checkNames[BatchMode](t, "KVF_BATCH_MODE_", strings.ToLower)
	checkNames[Form](t, "KVF_FORM_", strings.ToLower)
	checkNames[Access](t, "KVF_ACCESS_", strings.ToLower)
	checkNames[KeyEventKind](t, "KVF_KEY_", strings.ToLower)
}

func TestEveryStatusOfTheHeaderHasAMessage(t *testing.T) {
	for rest, value := range constants(t, "KVF_ERROR_") {
		if message := Status(value).Error(); strings.HasPrefix(message, "kvferry.Status(") {
			t.Errorf("KVF_ERROR_%s has no message", rest)
		}
	}
}

func TestOtherValuesHaveNamesToo(t *testing.T) {
	equal(t, OK.String(), "Ok")
	equal(t, fmt.Sprint(RouteAny, Dtype(99)), "any kvferry.Dtype(99)")
}

func TestAStatusStillPrintsAsAnError(t *testing.T) {
	equal(t, fmt.Sprintf("%v, %s, %d", ErrNoGPU, ErrIO, ErrIO), "no GPU, I/O error, 9")
	equal(t, fmt.Errorf("saving: %w", ErrNotFound).Error(), "saving: not found")
}
