package kafkatest

import "testing"

// Gate holds a broker's script or a tap at one point, until the test lets it go on.
type Gate struct {
	// Reached is closed when Hold is called.
	Reached chan struct{}

	t      testing.TB
	opened chan struct{}
}

// NewGate returns a gate that is shut.
func NewGate(t testing.TB) *Gate {
	return &Gate{Reached: make(chan struct{}), t: t, opened: make(chan struct{})}
}

// Hold waits until the gate is opened or the test ends. It may be called once.
func (g *Gate) Hold() {
	close(g.Reached)
	select {
	case <-g.opened:
	case <-g.t.Context().Done():
	}
}

// Open lets Hold return.
func (g *Gate) Open() { close(g.opened) }
