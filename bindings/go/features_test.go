package kvferry_test

import (
	"context"
	"encoding/binary"
	"errors"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"testing"
	"time"

	. "kvferry"
)

func TestABlockFileSurvivesReopening(t *testing.T) {
	ferry, path := hostContext(t), filepath.Join(t.TempDir(), "blocks")
	src, dst := newHostCache(t, ferry, nhd, true), newHostCache(t, ferry, nhd, false)
	file := closeLater(t, must(CreateFile(path, must(src.Layout()), &CreateOptions{Identity: "model", PartLayers: 1})))
	fails(t, errorOf(ferry.Copy(src.Blocks(0, 1), file.Blocks(2, 3).Tags(7))), ErrInvalidArgument, "1 tags for 2 ids")
	run(ferry.Copy(src.Blocks(0, 1), file.Blocks(2, 3).Tags(7, 8)))
	check(file.Discard(3))
	check(file.Flush())
	fails(t, errorOf(OpenFile(path, nil)), ErrBusy, "")

	late := held(ferry, src.Blocks(2), file.Blocks(1))
	brief, cancel := context.WithTimeout(ctx, time.Millisecond)
	defer cancel()
	fails(t, file.Shutdown(brief), context.DeadlineExceeded, "")
	check(late.Ready(0, now))
	check(file.Close())
	run(late, nil)

	equal(t, errorOf(OpenFile(path, &OpenOptions{Identity: "another"})) != nil, true)
	file = closeLater(t, must(OpenFile(path, &OpenOptions{Identity: "model", ReadOnly: true})))
	equal(t, must(file.FileInfo()), FileInfo{Identity: "model", PartLayers: 1, PartHeads: 2})
	equal(t, must(file.Info()), CacheInfo{Tier: TierFile, Device: NoDevice, ReadOnly: true})
	equal(t, must(file.List(1, 3)), []BlockEntry{{BlockComplete, false, 0}, {BlockComplete, true, 7}, {BlockEmpty, false, 0}})
	run(ferry.Copy(file.Blocks(2).Tags(7), dst.Blocks(1)))
	equal(t, dst.block(1), src.block(0))
}

func TestFileErrorsMatchTheStandardOnes(t *testing.T) {
	ferry, path := hostContext(t), filepath.Join(t.TempDir(), "blocks")
	cache := newHostCache(t, ferry, nhd, true)
	fails(t, errorOf(OpenFile(path, nil)), ErrNotFound, "")
	fails(t, errorOf(OpenFile(path, nil)), fs.ErrNotExist, "")
	file := closeLater(t, must(CreateFile(path, must(cache.Layout()), nil)))
	fails(t, errorOf(CreateFile(path, must(cache.Layout()), nil)), fs.ErrExist, "")

	miss := closeLater(t, must(ferry.Copy(file.Blocks(0), cache.Blocks(0)))).Wait(ctx)
	fails(t, miss, ErrNotFound, "")
	equal(t, errors.Is(miss, fs.ErrNotExist), false)
	equal(t, must(ferry.Counter(CounterMisses, RouteAny)), 1)
}

func TestAPlainFileIsACache(t *testing.T) {
	ferry := hostContext(t)
	src := newHostCache(t, ferry, nhd, true)
	plain := closeLater(t, must(os.Create(filepath.Join(t.TempDir(), "plain"))))
	check(plain.Truncate(10 + 4*blockBytes))
	file := closeLater(t, must(WrapFile(plain, 10, must(src.Layout()))))
	run(ferry.Copy(src.Blocks(2), file.Blocks(0)))
	equal(t, must(os.ReadFile(plain.Name()))[10:][:blockBytes], src.block(2))
}

func floats(values ...float32) (data []byte) {
	for _, value := range values {
		data = binary.LittleEndian.AppendUint32(data, math.Float32bits(value))
	}
	return data
}

func smallCheckpoint(t *testing.T) *Checkpoint {
	const header = `{"__metadata__":{"k":"v"},"w":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]},` +
		`"n\u0000":{"dtype":"U8","shape":[],"data_offsets":[24,25]}}`
	data := append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...)
	path := filepath.Join(t.TempDir(), "model.safetensors")
	check(os.WriteFile(path, append(append(data, floats(1, 2, 3, 4, 5, 6)...), 'x'), 0o600))
	return closeLater(t, must(OpenCheckpoint(path)))
}

func TestACheckpointIsDescribedAndLoaded(t *testing.T) {
	ferry, checkpoint := hostContext(t), smallCheckpoint(t)
	equal(t, checkpoint.Len(), 2)
	equal(t, must(checkpoint.Tensor(0)), TensorInfo{
		Name: "w", Dtype: F32, DtypeName: "F32", Shape: []uint64{2, 3}, Bytes: 24,
		Address: 0, Strides: nil, Tier: TierFile, Device: NoDevice,
	})
	equal(t, must(checkpoint.Tensor(must(checkpoint.Find("n\x00")))).Name, "n\x00")
	equal(t, must(checkpoint.Metadata()), map[string]string{"k": "v"})
	fails(t, errorOf(checkpoint.Find("")), ErrNotFound, "")

	upload, column := closeLater(t, must(ferry.NewUpload(checkpoint))), make([]byte, 20)
	mine := closeLater(t, must(ferry.BorrowBytes(column, nil)))
	check(upload.EnqueueAll(Cast{Dtype: BF16, FloatsOnly: true}))
	check(upload.Enqueue(Entry{Name: "w", ResultName: "column", Ranges: []Range{{0, 2}, {1, 1}}, Into: mine.At(4), Strides: []uint64{8, 4}}))
	finished := false
	tensors := must(upload.Finish(ctx, now, &UploadOptions{Progress: func(done, total uint64) { finished = done == total }}))
	equal(t, []any{finished, tensors.Len(), must(tensors.Find("column"))}, []any{true, 3, 2})
	equal(t, column, floats(0, 2, 0, 5, 0))

	loaded, place := must(tensors.Tensor(0)), must(tensors.Place(0))
	defer place.Buffer.Close()
	equal(t, loaded, TensorInfo{
		Name: "w", Dtype: BF16, DtypeName: "BF16", Shape: []uint64{2, 3}, Bytes: 12,
		Address: loaded.Address, Strides: []uint64{6, 2}, Tier: TierSystem, Device: NoDevice,
	})
	// A DLManagedTensor starts with its address. A test has no cgo to run the deleter with.
	equal(t, *(*Address)(must(tensors.ExportDLPack(0, true))), loaded.Address)
	check(tensors.Close())
	equal(t, element(must(place.Buffer.Bytes())[place.Offset:], 1), 0x4000)
}

func TestAnUploadIsCancelled(t *testing.T) {
	newUpload := func() *Upload {
		upload := closeLater(t, must(hostContext(t).NewUpload(smallCheckpoint(t))))
		check(upload.Enqueue(Entry{Name: "w"}))
		return upload
	}
	over, cancel := context.WithCancel(ctx)
	cancel()
	_, err := newUpload().Finish(over, now, nil)
	fails(t, err, context.Canceled, "")
	fails(t, err, ErrCancelled, "")

	upload := newUpload()
	check(upload.Cancel())
	fails(t, errorOf(upload.Finish(ctx, now, nil)), ErrCancelled, "")
}

func TestASharedPoolIsImported(t *testing.T) {
	ferry := hostContext(t)
	src, dst := newHostCache(t, ferry, nhd, true), newHostCache(t, ferry, nhd, false)
	pool := closeLater(t, must(ferry.AllocateShared(must(src.Layout()), TierSystem)))
	open := func(access Access) *Cache {
		exported := must(pool.Export(access, nil))
		defer exported.Close()
		return closeLater(t, must(ferry.Import(exported.Bytes, exported.FDs, nil)))
	}
	writer, reader := open(Writable), open(ReadOnly)
	run(ferry.Copy(src.Blocks(1), writer.Blocks(2)))
	run(ferry.Copy(reader.Blocks(2), dst.Blocks(3)))
	equal(t, dst.block(3), src.block(1))
	equal(t, must(reader.Info()).ReadOnly, true)
}

func TestAgentsCopyAndNotify(t *testing.T) {
	if os.Getenv("KVFERRY_NIXL_LIB") == "" {
		t.Skip("skipped: it needs KVFERRY_NIXL_LIB")
	}
	ferry := hostContext(t)
	src, dst := newHostCache(t, ferry, nhd, true), newHostCache(t, ferry, nhd, false)
	owner, peer := closeLater(t, must(NewAgent("lo", nil))), closeLater(t, must(NewAgent("lo", &AgentOptions{Timeout: time.Minute})))
	exported := closeLater(t, must(dst.Export(Writable, owner)))
	remote := closeLater(t, must(ferry.Import(exported.Bytes, nil, peer)))
	brief, cancel := context.WithTimeout(ctx, time.Millisecond)
	defer cancel()
	fails(t, errorOf(owner.Receive(brief)), context.DeadlineExceeded, "")

	transfer := must(ferry.Copy(src.Blocks(1), remote.Blocks(2)))
	check(remote.Notify([]byte("do\x00ne"), transfer))
	equal(t, must(owner.Receive(ctx)), Notification{Message: []byte("do\x00ne"), Arrived: true})
	equal(t, dst.block(2), src.block(1))
	run(transfer, nil)
	fails(t, remote.Notify(nil, transfer), ErrClosed, "")
}
