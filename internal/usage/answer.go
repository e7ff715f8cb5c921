package usage

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/observe"
)

const (
	day = 24 * time.Hour
	// leastWatched is how long the proxy must have watched for a "yes": even an hourly job has run by then.
	leastWatched = time.Hour
)

// conclude fills in the needs, the answer and its text. Shortest is the least that any one replica's record covers.
func (s *Summary) conclude(all []Need, shortest time.Duration) {
	slices.SortFunc(all, latestFirst)
	s.Needs, s.Earlier, s.Caveats = []Need{}, []Need{}, append([]string{}, s.Caveats...)
	for _, n := range all {
		if n.LastAt.Before(s.Since) {
			s.Earlier = append(s.Earlier, n)
		} else {
			s.Needs = append(s.Needs, n)
		}
	}
	watched := periods(s.Watched).total()
	s.WatchedSeconds = int64(watched / time.Second)
	hard, soft := withSoftLimit(s.Needs, false), withSoftLimit(s.Needs, true)
	span := "the " + duration(watched) + " watched"
	if !s.Since.IsZero() {
		span += " since " + clock(s.Since)
	}

	var text []string
	say := func(applies bool, sentence string) {
		if applies {
			text = append(text, sentence)
		}
	}
	switch {
	case len(hard) > 0:
		s.Answer = No
		say(true, fmt.Sprintf("No: %s needed it in %s, most recently %s ago.", clients(hard), span, duration(s.Now.Sub(hard[0].LastAt))))
		say(s.Since.IsZero() && s.Now.Sub(hard[0].LastAt) > leastWatched, "If that has been fixed, ask about the time after it with report --since.")
		say(slices.ContainsFunc(hard, func(n Need) bool { return n.Reason == string(observe.Bridged) }), "A bridged client needs it only from Kafka 4 on.")
	case s.LastBatchAt.Before(later(s.Since, s.Now.Add(-Retention)).Truncate(time.Second)):
		s.Answer = Unknown
		say(true, "Too early to tell: no batch was stored through it in "+span+".")
	case shortest == 0 && watched >= time.Minute:
		s.Answer = Unknown
		say(true, "It cannot tell: no client needed it in "+span+", but one replica has watched nothing.")
	case shortest.Round(time.Minute) < leastWatched:
		s.Answer = Unknown
		say(true, "Too early to tell: no client needed it in "+span+", but an answer takes at least an hour, and better a week.")
	case !s.OffloadAt.IsZero():
		s.Answer = Unknown
		say(true, "It cannot tell: no client needed it in "+span+", but topics may retain stubs from up to "+clock(s.OffloadAt)+". If none does, it can go as far as it has seen.")
	default:
		s.Answer = Yes
		say(true, "Yes, as far as it has seen: no client needed it in "+span+". A job that runs "+rarerThan(shortest)+" may not have run in that time.")
	}
	if before := withSoftLimit(s.Earlier, false); len(before) > 0 && s.Answer != No {
		say(true, fmt.Sprintf("Before that, %s needed it, most recently %s ago.", clients(before), duration(s.Now.Sub(before[0].LastAt))))
	}
	say(true, "It has been watching since "+clock(s.WatchingSince)+gaps(s.Watched, later(s.Since, s.WatchingSince))+".")
	say(s.Answer != No && shortest > 0 && watched-shortest >= time.Minute, "One replica has a record of its own, which covers only "+duration(shortest)+".")
	say(len(soft) > 0, "Batches of "+clients(soft)+" were over only --limit or a rule: the broker would take them whole, so check that the consumers can too.")
	s.Text = strings.Join(append(text, s.Caveats...), " ")
}

// gaps describes the times after from that were not watched, as the end of a sentence.
func gaps(watched []Period, from time.Time) string {
	var all periods
	for _, p := range watched {
		if p.From.Sub(from) >= time.Second {
			all = append(all, Period{from, p.From})
		}
		from = p.To
	}
	if len(all) == 0 {
		return ""
	}
	longest := slices.MaxFunc(all, byLength)
	text := duration(longest.length()) + " from " + clock(longest.From)
	if len(all) == 1 {
		return ", except for " + text
	}
	return fmt.Sprintf(", except for %d gaps of %s in all; the longest is %s", len(all), duration(all.total()), text)
}

func withSoftLimit(needs []Need, softLimit bool) []Need {
	return slices.DeleteFunc(slices.Clone(needs), func(n Need) bool { return n.SoftLimit != softLimit })
}

// clients counts as the report does: a client is one client id on one host.
func clients(needs []Need) string {
	named, more := map[[2]string]bool{}, false
	for _, n := range needs {
		if n.Topic == Other {
			more = true
		} else {
			named[[2]string{n.ClientID, n.Address}] = true
		}
	}
	switch {
	case len(named) == 0:
		return "some clients"
	case more:
		return "at least " + count(len(named), "client")
	}
	return count(len(named), "client")
}

func rarerThan(watched time.Duration) string {
	switch {
	case watched < day:
		return "nightly or weekly"
	case watched < 7*day:
		return "weekly or monthly"
	}
	return "monthly"
}

// securityCaveats names the settings that clients take over when the proxy goes.
func securityCaveats(s *config.Security) (caveats []string) {
	if s.SASLMechanism != "" {
		caveats = append(caveats, "The proxy authenticates for its clients (--sasl-mechanism), so without it they need SASL settings of their own.")
	}
	switch {
	case s.BrokerTLSCert != "":
		caveats = append(caveats, "The proxy shows the brokers its own certificate (--broker-tls-cert), so without it clients need TLS settings and a certificate of their own.")
	case s.UsesBrokerTLS():
		caveats = append(caveats, "The proxy makes the TLS connections to the brokers (--broker-tls), so without it clients need TLS settings of their own that trust the brokers.")
	case s.TLSCert != "":
		caveats = append(caveats, "The proxy ends its clients' TLS (--tls-cert) and reaches the brokers without, so without it clients need a TLS listener on the brokers, or other settings.")
	}
	return caveats
}
