package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"time"
)

// adminFlag is the flag of the commands that ask a running proxy.
type adminFlag struct {
	Admin string `placeholder:"HOST:PORT" default:"127.0.0.1:19090" help:"The proxy's admin address (default ${default})."`
}

// get fails unless the response is 200. It uses no HTTP proxy: the admin address is local, or in the cluster.
func (f adminFlag) get(ctx context.Context, path string) (io.ReadCloser, error) {
	address := strings.TrimSuffix(strings.TrimPrefix(f.Admin, "http://"), "/")
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, usageError{fmt.Errorf("--admin: %q is not HOST:PORT", f.Admin)}
	}
	if addr, _ := netip.ParseAddr(host); host == "" || addr.IsUnspecified() { // as BATCHFIT_ADMIN is for serve
		address = net.JoinHostPort("127.0.0.1", port)
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+path, nil)
	if err != nil {
		return nil, err
	}
	transport := &http.Transport{DialContext: (&net.Dialer{Timeout: 5 * time.Second}).DialContext, ResponseHeaderTimeout: 10 * time.Second}
	resp, err := transport.RoundTrip(req)
	if err == nil && resp.StatusCode == http.StatusForbidden { // a name that leads to loopback, as a tunnel's does
		_ = resp.Body.Close()
		req.Host = "localhost"
		resp, err = transport.RoundTrip(req)
	}
	if err != nil {
		return nil, fmt.Errorf("no proxy responds at %s; is it running, with that --admin? (%w)", address, err)
	}
	if resp.StatusCode != http.StatusOK {
		defer resp.Body.Close()
		reason, _ := io.ReadAll(io.LimitReader(resp.Body, 1000))
		return nil, fmt.Errorf("%s returned %s: %q", address, resp.Status, strings.TrimSpace(string(reason)))
	}
	return resp.Body, nil
}

type healthCommand struct {
	adminFlag
	Ready bool `help:"Ask whether it is ready, not only whether it is alive."`
}

func (c *healthCommand) Run(ctx context.Context) error {
	path := "/healthz"
	if c.Ready {
		path = "/readyz"
	}
	body, err := c.get(ctx, path)
	if err != nil {
		return err
	}
	fmt.Println("ok")
	return body.Close()
}
