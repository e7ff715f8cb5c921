// Package admin serves the proxy's metrics, probes, report and page over HTTP. Every route is read-only.
package admin

import (
	"embed"
	"encoding/json"
	"io"
	"io/fs"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/tail"
)

const writeTimeout = 30 * time.Second

//go:embed page
var files embed.FS

// Source is what the routes report on.
type Source struct {
	Metrics prometheus.Gatherer
	// Healthy fails if only a restart can help. Ready fails while clients would not be served.
	Healthy, Ready func() error
	// Report covers all that was seen if since is zero.
	Report func(since time.Time) diagnosis.Report
	Tail   *tail.Hub
	// Pprof adds the profiles.
	Pprof bool
	Hosts Hosts
}

// NewServer returns the admin server, not yet listening.
func NewServer(source Source) *http.Server {
	mux, spool, conns := http.NewServeMux(), newSpool(), new(connections)
	mux.Handle("GET /metrics", spool.serve(promhttp.HandlerFor(source.Metrics, promhttp.HandlerOpts{})))
	mux.Handle("GET /healthz", probe(source.Healthy))
	mux.Handle("GET /readyz", probe(source.Ready))
	mux.Handle("GET /api/v1/report", spool.serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		since, err := ParseSince(r.URL.Query().Get("since"), time.Now())
		if err != nil {
			http.Error(w, "since: "+err.Error(), http.StatusBadRequest)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(source.Report(since))
	})))
	mux.Handle("GET /api/v1/tail", streamTail(source.Tail, conns))
	page, _ := fs.Sub(files, "page") // the name is constant
	mux.Handle("GET /", http.FileServerFS(page))
	if source.Pprof {
		handleProfiles(mux)
	}
	return &http.Server{
		Handler:        guarded(source.Hosts.guard(mux)),
		ReadTimeout:    10 * time.Second,
		WriteTimeout:   writeTimeout,
		IdleTimeout:    2 * time.Minute,
		MaxHeaderBytes: 16 << 10,
		ConnContext:    withConn,
		ConnState:      conns.changed,
	}
}

// guarded keeps a browser from running or loading anything but the page's own files.
func guarded(next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Security-Policy", "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Cache-Control", "no-store")
		next.ServeHTTP(w, r)
	}
}

func probe(check func() error) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if err := check(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		_, _ = io.WriteString(w, "ok\n")
	}
}
