package kvferry_test

import (
	"encoding/binary"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	. "kvferry"
)

type stored struct {
	name, dtype string
	shape       []int
	data        []byte
}

func vector(name string, values ...float32) stored {
	return stored{name, "F32", []int{len(values)}, floats(values...)}
}

func save(folder, stem string, tensors ...stored) string {
	entries, payload := map[string]any{}, []byte{}
	for _, tensor := range tensors {
		offsets := []int{len(payload), len(payload) + len(tensor.data)}
		entries[tensor.name] = map[string]any{"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
		payload = append(payload, tensor.data...)
	}
	header, path := must(json.Marshal(entries)), filepath.Join(folder, stem+".safetensors")
	data := append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...)
	check(os.WriteFile(path, append(data, payload...), 0o600))
	return path
}

func uploadOf(t *testing.T, ferry *Context, tensors ...stored) *Upload {
	checkpoint := closeLater(t, must(OpenCheckpoint(save(t.TempDir(), "model", tensors...))))
	return closeLater(t, must(ferry.NewUpload(checkpoint)))
}

func contents(tensors *Tensors, index int) []byte {
	place := must(tensors.Place(index))
	defer place.Buffer.Close()
	return append([]byte{}, must(place.Buffer.Bytes())[place.Offset:][:must(tensors.Tensor(index)).Bytes]...)
}

func TestAListOfFilesOpensInItsOrder(t *testing.T) {
	a, b := save(t.TempDir(), "a", vector("a", 1)), save(t.TempDir(), "b", vector("b", 2))
	both := closeLater(t, must(OpenCheckpointFiles(b, a)))
	equal(t, []string{must(both.Tensor(0)).Name, must(both.Tensor(1)).Name}, []string{"b", "a"})
	equal(t, must(both.Warnings()), nil)
	fails(t, errorOf(OpenCheckpointFiles()), ErrInvalidArgument, "")
	fails(t, errorOf(OpenCheckpointFiles(a, b+"\x00")), ErrInvalidArgument, "NUL")
}

func TestAVariantIsChosenAndAStaleIndexIsReported(t *testing.T) {
	folder := t.TempDir()
	save(folder, "model", vector("plain", 1))
	save(folder, "model.fp16", vector("variant", 1))
	variant := closeLater(t, must(OpenCheckpointWith(folder, &CheckpointOptions{Variant: "fp16"})))
	equal(t, must(variant.Tensor(0)).Name, "variant")
	fails(t, errorOf(OpenCheckpointWith(folder, &CheckpointOptions{Variant: "ema"})), ErrNotFound, "ema")

	const index = "model.safetensors.index.json"
	check(os.WriteFile(filepath.Join(folder, index), []byte(`{"weight_map":{"plain":"gone.safetensors"}}`), 0o600))
	plain := must(OpenCheckpointWith(folder, nil))
	equal(t, must(plain.Tensor(0)).Name, "plain")
	warnings := must(plain.Warnings())
	check(plain.Close())
	equal(t, len(warnings) == 1 && strings.Contains(warnings[0], index), true)
	fails(t, errorOf(plain.Warnings()), ErrClosed, "")
}

func TestAnEntryIsViewedSteppedThroughAndSharded(t *testing.T) {
	counting := vector("w", 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
	upload := uploadOf(t, hostContext(t), counting, vector("one", 7))
	extents := []uint64{4, 4, 99}
	part := Entry{Name: "w", View: extents[:2], Ranges: []Range{{1, 3}}, Steps: []uint64{2}, Shard: &Shard{}}
	fails(t, upload.Enqueue(part), ErrInvalidArgument, "Ranks is 0")
	part.Shard = &Shard{Axis: -1, Ranks: 2}
	fails(t, upload.Enqueue(part), ErrInvalidArgument, "Axis is -1")
	part.Shard = &Shard{Axis: 1, Rank: 3, Ranks: 4}
	check(upload.Enqueue(part))
	equal(t, extents[2], 99)
	check(upload.Enqueue(Entry{Name: "one", View: []uint64{}}))

	tensors := closeLater(t, must(upload.Finish(ctx, now, &UploadOptions{BypassPageCache: true})))
	equal(t, [][]byte{contents(tensors, 0), contents(tensors, 1)}, [][]byte{floats(7, 15), floats(7)})
	equal(t, [][]uint64{must(tensors.Tensor(0)).Shape, must(tensors.Tensor(1)).Shape}, [][]uint64{{2, 1}, nil})
}

func TestScalesAreAppliedOrKept(t *testing.T) {
	ones := stored{"w", "F8_E4M3", []int{1, 4}, []byte("\x38\x38\x38\x38")}
	scale := stored{"w_scale", "F32", []int{1, 2}, floats(2, 8)}
	upload := uploadOf(t, hostContext(t), ones, scale, vector("norm", 1))
	check(upload.EnqueueAll(Cast{Dtype: F16, KeepScales: true}))
	widened := Entry{Name: "w", ResultName: "implied", Cast: Cast{Dtype: F32}, Scale: "absent"}
	fails(t, upload.Enqueue(widened), ErrNotFound, "absent")
	widened.Scale = "w_scale"
	check(upload.Enqueue(widened))
	widened.ResultName, widened.ScaleBlock = "given", []uint64{1, 3}
	check(upload.Enqueue(widened))

	tensors := closeLater(t, must(upload.Finish(ctx, now, nil)))
	equal(t, []Dtype{must(tensors.Tensor(0)).Dtype, must(tensors.Tensor(2)).Dtype}, []Dtype{F8E4M3, F16})
	equal(t, contents(tensors, 1), floats(2, 8))
	equal(t, [][]byte{contents(tensors, 3), contents(tensors, 4)}, [][]byte{floats(2, 2, 8, 8), floats(2, 2, 2, 8)})
}
