package diagnosis

import (
	"fmt"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/batchfit/batchfit/internal/observe"
)

// pressure is a spell in which connections waited for memory. It ends when none has for idleAfter.
type pressure struct {
	// worst is the state when the most of them waited.
	worst   observe.Memory
	seconds int
	lastAt  time.Time
}

// WaitingForMemory notes that connections wait for memory. It is called once a second while they do.
func (e *Engine) WaitingForMemory(m *observe.Memory) {
	e.mu.Lock()
	defer e.mu.Unlock()
	p := &e.pressure
	if !p.isRecent(m.Time) {
		*p = pressure{}
	}
	if p.seconds, p.lastAt = p.seconds+1, m.Time; m.Waiting() >= p.worst.Waiting() || m.Slow > p.worst.Slow {
		p.worst = *m
	}
}

func (p *pressure) isRecent(now time.Time) bool {
	return p.seconds > 0 && now.Sub(p.lastAt) < idleAfter
}

func (p *pressure) finding() Finding {
	m := &p.worst
	evidence := fmt.Sprintf("For about %s, connections waited for memory, %d of them at once. Lighter connections go first. The client %s held the most, %s on one connection.",
		count(p.seconds, "second", "seconds"), m.Waiting(), observe.Printable(observe.Text(m.Heaviest.ID)), size(m.HeaviestBytes))
	options := []string{fmt.Sprintf("raise --memory from %s, and the container's limit with it", humanize.IBytes(uint64(m.Budget))), "make the producers' batches smaller"}
	if m.Slow > 0 {
		evidence += fmt.Sprintf(" A quota or a slow broker held up %s.", count(m.Slow, "connection", "connections"))
		options = []string{"raise the producers' quota or speed up the broker, since more memory would not get their records stored sooner"}
	}
	return Finding{
		Kind: "waiting_for_memory", Severity: isWarning, Title: "Connections wait for memory", ClientID: observe.Text(m.Heaviest.ID), Address: m.Heaviest.Host,
		Evidence: evidence, Remedy: sentence(options...), LastSeen: p.lastAt,
	}
}
