package admin

import (
	"encoding/json"
	"net/http"
	"time"

	"github.com/batchfit/batchfit/internal/tail"
)

// streamTail writes a JSON line for each batch, until the reader leaves or has taken nothing for a long time.
func streamTail(hub *tail.Hub, conns *connections) http.HandlerFunc {
	const patience = 10 * time.Minute // a reader may be a pager
	return func(w http.ResponseWriter, r *http.Request) {
		query := r.URL.Query()
		reader, err := hub.Subscribe(tail.Filter{Topic: query.Get("topic"), Client: query.Get("client"), Outcomes: query["outcome"]})
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		defer hub.Unsubscribe(reader)
		defer conns.keep(r)()
		w.Header().Set("Content-Type", "application/x-ndjson")
		control, out := http.NewResponseController(w), json.NewEncoder(w)
		_ = control.SetReadDeadline(time.Time{})
		for err = control.Flush(); err == nil; {
			select {
			case <-r.Context().Done():
				return
			case line := <-reader.Lines:
				_ = control.SetWriteDeadline(time.Now().Add(patience))
				err = out.Encode(line)
			}
			if lost := reader.Lost(); err == nil && lost > 0 {
				err = out.Encode(tail.Gap{Dropped: lost})
			}
			if err == nil && len(reader.Lines) == 0 {
				err = control.Flush()
			}
		}
	}
}
