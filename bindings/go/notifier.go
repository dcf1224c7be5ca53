package kvferry

import (
	"os"
	"sync"
	"time"
)

// A notifier closes a channel at the end of each transfer or stage that it is asked about. It has one
// queue, and one goroutine that parks in the runtime's poller. Both last as long as the process.
type notifier struct {
	mutex     sync.Mutex
	queue     *CompletionQueue
	lastToken uint64
	channels  map[uint64]chan struct{}
}

var ends = notifier{channels: map[uint64]chan struct{}{}}

// How many completions are reaped in one call.
const reapCapacity = 256

// notify gives a channel that is closed at the end which watch asks the queue for.
func (n *notifier) notify(watch func(queue *CompletionQueue, token uint64) error) (chan struct{}, error) {
	ended := make(chan struct{})
	queue, token, err := n.add(ended)
	if err != nil {
		return nil, err
	}
	if err := watch(queue, token); err != nil {
		n.release(token)
		return nil, err
	}
	return ended, nil
}

func (n *notifier) add(ended chan struct{}) (*CompletionQueue, uint64, error) {
	n.mutex.Lock()
	defer n.mutex.Unlock()
	if n.queue == nil {
		queue, err := NewCompletionQueue()
		if err != nil {
			return nil, 0, err
		}
		n.queue = queue
		go n.serve(queue)
	}
	n.lastToken++
	n.channels[n.lastToken] = ended
	return n.queue, n.lastToken, nil
}

func (n *notifier) release(token uint64) {
	n.mutex.Lock()
	defer n.mutex.Unlock()
	close(n.channels[token])
	delete(n.channels, token)
}

// serve never returns, and so the file, which borrows the queue's descriptor, is never closed.
func (n *notifier) serve(queue *CompletionQueue) {
	fd, _ := queue.Fd()
	poller, _ := os.NewFile(uintptr(fd), "kvferry completions").SyscallConn()
	for {
		// Read returns only if a reap fails or the runtime cannot poll the descriptor. This loop then polls.
		poller.Read(func(uintptr) (stop bool) { return n.drain(queue) != nil })
		time.Sleep(longestPause)
	}
}

// drain empties the queue, since the runtime's poller reports only a change.
func (n *notifier) drain(queue *CompletionQueue) error {
	for {
		reaped, err := get(func(s *scope) []Completion { return queue.reap(s, reapCapacity, 0) })
		for _, completion := range reaped {
			n.release(completion.Token)
		}
		if len(reaped) < reapCapacity {
			return err
		}
	}
}
