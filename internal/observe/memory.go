package observe

import "time"

// Memory is the state of the memory pools at one time.
type Memory struct {
	Time time.Time
	// Budget is --memory, and Held what all connections hold.
	Budget, Held             int
	Frames, Working, Fetched Waits
	// The rest is set only while connections wait. Slow counts those that wait on a quota or a slow broker.
	Heaviest            Client
	HeaviestBytes, Slow int
}

// Waits counts the connections that wait for one pool now, and sums the time of all waits since the start.
type Waits struct {
	Connections int
	Total       time.Duration
}

// Waiting returns how many connections wait for memory.
func (m *Memory) Waiting() int {
	return m.Frames.Connections + m.Working.Connections + m.Fetched.Connections
}
