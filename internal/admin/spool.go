package admin

import (
	"bytes"
	"context"
	"net/http"
	"slices"
	"sync"
	"time"
)

const (
	// No further response is made while those that wait for their readers have maxSpooled bytes.
	maxSpooled = 2 << 20
	// A reader is then cut off if it has taken nothing for stalledAfter, or not everything in overdueAfter.
	stalledAfter, overdueAfter = 250 * time.Millisecond, 3 * time.Second
)

// spool makes large responses one at a time, and keeps only their bytes while they are read. So their memory is bounded,
// and readers that hang keep nobody else from being served.
type spool struct {
	turn chan struct{}

	mu      sync.Mutex // guards waiting, and the times of what is in it
	waiting []*spooled
}

// spooled is a response, first as the handler's http.ResponseWriter.
type spooled struct {
	http.ResponseWriter
	body           bytes.Buffer
	size           int
	madeAt, readAt time.Time
}

func (s *spooled) Write(p []byte) (int, error) { return s.body.Write(p) }

func newSpool() *spool { return &spool{turn: make(chan struct{}, 1)} }

func (s *spool) serve(next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		const step = 32 << 10
		response := s.render(next, w, r)
		if response == nil {
			return
		}
		defer s.locked(func() {
			s.waiting = slices.DeleteFunc(s.waiting, func(other *spooled) bool { return other == response })
		})
		for part := range slices.Chunk(response.body.Bytes(), step) {
			if _, err := w.Write(part); err != nil {
				return
			}
			s.locked(func() { response.readAt = time.Now() })
		}
	}
}

func (s *spool) locked(work func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	work()
}

// render returns nil if the request ends first.
func (s *spool) render(next http.Handler, w http.ResponseWriter, r *http.Request) *spooled {
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-r.Context().Done():
		return nil
	}
	if !s.makeSpace(r.Context()) {
		return nil
	}
	response := &spooled{ResponseWriter: w}
	next.ServeHTTP(response, r)
	response.size, response.madeAt, response.readAt = response.body.Cap(), time.Now(), time.Now()
	s.locked(func() { s.waiting = append(s.waiting, response) })
	return response
}

func (s *spool) makeSpace(ctx context.Context) bool {
	for ; ctx.Err() == nil; time.Sleep(stalledAfter / 10) {
		bytes := 0
		s.locked(func() {
			for _, response := range slices.Backward(s.waiting) {
				if bytes += response.size; bytes >= maxSpooled && (time.Since(response.readAt) > stalledAfter || time.Since(response.madeAt) > overdueAfter) {
					_ = http.NewResponseController(response.ResponseWriter).SetWriteDeadline(time.Now())
				}
			}
		})
		if bytes < maxSpooled {
			return true
		}
	}
	return false
}
