package admin

import (
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
)

// Hosts are the names by which a browser may reach an admin server that listens on loopback. Any web page can make its own
// name resolve to 127.0.0.1, and would then read the report (DNS rebinding).
type Hosts struct {
	// Checked is false if the server listens on another address, whose names it cannot know.
	Checked bool
	// Listed are allowed beside localhost and IP addresses.
	Listed []string
}

func hostName(host string) string {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	return strings.ToLower(strings.TrimSuffix(strings.Trim(strings.TrimSpace(host), "[]"), "."))
}

func (h Hosts) allows(host string) bool {
	name := hostName(host)
	_, err := netip.ParseAddr(name)
	// A request without a Host is HTTP/1.0, which no browser sends.
	return !h.Checked || err == nil || name == "localhost" || host == "" || slices.ContainsFunc(h.Listed, func(listed string) bool { return hostName(listed) == name })
}

// guard lets the metrics and the probes pass: those who ask for them use names of their own.
func (h Hosts) guard(next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if h.allows(r.Host) || slices.Contains([]string{"/metrics", "/healthz", "/readyz"}, r.URL.Path) {
			next.ServeHTTP(w, r)
			return
		}
		http.Error(w, fmt.Sprintf("batchfit does not serve this at the host %q; use localhost or an IP address, or add the name to --admin-hosts", hostName(r.Host)), http.StatusForbidden)
	}
}
