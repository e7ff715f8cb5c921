package admin

import (
	"bytes"
	"context"
	"fmt"
	"html"
	"io"
	"net/http"
	"net/url"
	"runtime"
	"runtime/pprof"
	"runtime/trace"
	"strconv"
	"time"

	"github.com/google/pprof/profile"
)

// These serve what net/http/pprof does. Importing that package would put the profiles on http.DefaultServeMux in every
// program that embeds the proxy.

func handleProfiles(mux *http.ServeMux) {
	mux.HandleFunc("GET /debug/pprof/{$}", listProfiles)
	mux.Handle("GET /debug/pprof/profile", recorded(30*time.Second, pprof.StartCPUProfile, pprof.StopCPUProfile))
	mux.Handle("GET /debug/pprof/trace", recorded(time.Second, trace.Start, trace.Stop))
	mux.HandleFunc("GET /debug/pprof/{name}", namedProfile)
}

func listProfiles(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	fmt.Fprintln(w, `<title>Profiles</title><ul><li><a href="profile">profile</a> (CPU, 30 s)<li><a href="trace">trace</a> (1 s)`)
	for _, p := range pprof.Profiles() {
		fmt.Fprintf(w, "<li><a href=\"%s?debug=1\">%s</a> (%d)\n", url.PathEscape(p.Name()), html.EscapeString(p.Name()), p.Count())
	}
}

func recorded(byDefault time.Duration, start func(io.Writer) error, stop func()) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		recording, cancel := duration(w, r, byDefault)
		defer cancel()
		w.Header().Set("Content-Type", "application/octet-stream")
		if err := start(w); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		<-recording.Done()
		stop()
	}
}

// duration returns a context that ends after the request's "seconds", and lifts the server's timeouts until then.
func duration(w http.ResponseWriter, r *http.Request, byDefault time.Duration) (context.Context, context.CancelFunc) {
	length := byDefault
	if seconds, err := strconv.ParseFloat(r.FormValue("seconds"), 64); err == nil && seconds > 0 {
		length = time.Duration(seconds * float64(time.Second))
	}
	control := http.NewResponseController(w)
	_ = control.SetReadDeadline(time.Time{})
	_ = control.SetWriteDeadline(time.Now().Add(length + writeTimeout))
	return context.WithTimeout(r.Context(), length)
}

func namedProfile(w http.ResponseWriter, r *http.Request) {
	p := pprof.Lookup(r.PathValue("name"))
	if p == nil {
		http.Error(w, "there is no such profile", http.StatusNotFound)
		return
	}
	if gc, _ := strconv.Atoi(r.FormValue("gc")); gc > 0 {
		runtime.GC()
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	if r.FormValue("seconds") != "" {
		interval, cancel := duration(w, r, time.Second)
		defer cancel()
		if err := writeChange(interval, w, p); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		}
		return
	}
	debug, _ := strconv.Atoi(r.FormValue("debug"))
	if debug != 0 {
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	}
	_ = p.WriteTo(w, debug)
}

// writeChange writes how a profile changes until the interval ends.
func writeChange(interval context.Context, w io.Writer, p *pprof.Profile) error {
	var first, second bytes.Buffer
	_ = p.WriteTo(&first, 0)
	<-interval.Done()
	_ = p.WriteTo(&second, 0)
	before, err := profile.Parse(&first)
	if err != nil {
		return err
	}
	after, err := profile.Parse(&second)
	if err != nil {
		return err
	}
	before.Scale(-1)
	change, err := profile.Merge([]*profile.Profile{before, after})
	if err != nil {
		return err
	}
	change.TimeNanos, change.DurationNanos = after.TimeNanos, after.TimeNanos-before.TimeNanos
	return change.Write(w)
}
